"""Gives a compile one large chunk of Python's frame stack.

Since 3.11, CPython keeps frames in chunks of 16 kB, and unmaps a chunk as soon as it is empty. A
loop whose calls happen to cross the end of one maps and unmaps memory for each call.
"""

from typing import Any

from cachekit import Layer

LAYER = Layer("frame_stack")
# Chunks grow by doubling, so a frame just over 256 kB leaves as much again for the calls below it.
_SLOTS = 2**15


@LAYER.wrap(
    "torch._dynamo.convert_frame:_compile",
    "torch._inductor.compile_fx:_compile_fx_inner",  # A backward is compiled outside any frame.
    upstream="https://github.com/python/cpython/issues/142183",
)
def call_with_room(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Starts a compile in a large chunk of the frame stack."""
    return original(*args, **kwargs)


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=_SLOTS)
