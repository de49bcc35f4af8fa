"""Spares Dynamo work on bytecode that it only reads offsets from, at each graph break."""

import copy
import sys
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

from cachekit import Layer
from cachekit_plugins.common import torch_names

LAYER = Layer("graph_breaks")
_RESUME = "torch._dynamo.resume_execution"
# In the known releases, the code that is assembled after these passes is thrown away, and only the
# opcodes and offsets of a resume function's original instructions are read.
_READING_PASSES = ("find_orig_offset_transform", "remap_block_offsets")


def _copy_each(instructions: list[Any]) -> list[Any]:
    return list(map(copy.copy, instructions))


def _has(name: str, wanted: bool = True) -> Any:
    return lambda _, module: torch_names.is_known_release() and hasattr(module, name) == wanted


# A wrapper would also replace the function in the modules that trace with it.
@LAYER.patches.set(f"{_RESUME}:transform_code_object", when=_has("transform_code_object"))
def _only_reading(module: ModuleType) -> Any:
    """Assembles no code after a pass that only reads."""
    original = module.transform_code_object
    instructions_of = sys.modules["torch._dynamo.bytecode_transformation"].cleaned_instructions

    def transform_code_object(code: CodeType, one_pass: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(one_pass, "__name__", None) not in _READING_PASSES:
            return original(code, one_pass, *args, **kwargs)
        return one_pass(instructions_of(code), {})

    return transform_code_object


@LAYER.patches.set(f"{_RESUME}:_deepcopy_instructions", when=_has("_deepcopy_instructions"))
def _shallow_copies() -> Any:
    """Makes shallow copies of the instructions."""
    return _copy_each


@LAYER.patches.set(f"{_RESUME}:copy", requires="copy", when=_has("_deepcopy_instructions", False))
def _shallow_copy_module() -> Any:
    """Makes shallow copies of the instructions, in a release that calls `deepcopy` itself."""
    return SimpleNamespace(deepcopy=_copy_each)
