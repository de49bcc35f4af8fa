"""At each graph break, Dynamo assembles a function three times only to read offsets from it."""

import contextlib
from types import CodeType, ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams
from cachekit_plugins.fingerprints.toolchain import torch_release

# Up to this release, the code that is assembled after these passes is thrown away.
_NEWEST_TORCH = (2, 16)
_READING_PASSES = ("find_orig_offset_transform", "remap_block_offsets")


class _AlreadyRead(Exception):
    """Ends a transformation before Dynamo assembles its result."""


def _attach(cache: Cache, resume_execution: ModuleType, seams: Seams) -> None:
    if torch_release() > _NEWEST_TORCH:
        return
    seams.require(resume_execution, "transform_code_object")
    original = resume_execution.transform_code_object

    def transform_code_object(code: CodeType, one_pass: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(one_pass, "__name__", None) not in _READING_PASSES:
            return original(code, one_pass, *args, **kwargs)

        def read_and_stop(*instructions_and_options: Any) -> None:
            one_pass(*instructions_and_options)
            raise _AlreadyRead

        with contextlib.suppress(_AlreadyRead):
            original(code, read_and_stop, *args, **kwargs)
        return None

    # `wrap` would also replace the function in the modules that trace with it.
    seams.set(resume_execution, "transform_code_object", transform_code_object)


LAYER = Layer("graph_breaks", {"torch._dynamo.resume_execution": _attach})
