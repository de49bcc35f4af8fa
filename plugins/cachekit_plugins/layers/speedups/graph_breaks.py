"""Spares Dynamo work on bytecode that it only reads offsets from, at each graph break."""

import copy
import sys
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from cachekit import Cache, Layer, Seams
from cachekit_plugins.common import torch_names

# In the known releases, the code that is assembled after these passes is thrown away, and only the
# opcodes and offsets of a resume function's original instructions are read.
_READING_PASSES = ("find_orig_offset_transform", "remap_block_offsets")


def _copy_each(instructions: list[Any]) -> list[Any]:
    return list(map(copy.copy, instructions))


def _attach(cache: Cache, resume_execution: ModuleType, seams: Seams) -> None:
    if not torch_names.is_known_release():
        return
    bytecode = sys.modules["torch._dynamo.bytecode_transformation"]
    seams.require(resume_execution, "transform_code_object", "copy")
    seams.require(bytecode, "cleaned_instructions")
    original = resume_execution.transform_code_object

    def transform_code_object(code: CodeType, one_pass: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(one_pass, "__name__", None) not in _READING_PASSES:
            return original(code, one_pass, *args, **kwargs)
        return one_pass(bytecode.cleaned_instructions(code), {})

    # `wrap` would also replace the function in the modules that trace with it.
    seams.set(resume_execution, "transform_code_object", transform_code_object)
    if hasattr(resume_execution, "_deepcopy_instructions"):
        seams.set(resume_execution, "_deepcopy_instructions", _copy_each)
    else:
        seams.set(resume_execution, "copy", SimpleNamespace(deepcopy=_copy_each))


LAYER = Layer("graph_breaks", {"torch._dynamo.resume_execution": _attach})
