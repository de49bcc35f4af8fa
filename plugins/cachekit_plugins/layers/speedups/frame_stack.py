"""Gives a compile one large chunk of Python's frame stack.

Since 3.11, CPython keeps frames in chunks of 16 kB, and unmaps a chunk as soon as it is empty. A
loop whose calls happen to cross the end of one maps and unmaps memory for each call.
"""

from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams

# Chunks grow by doubling, so a frame just over 256 kB leaves as much again for the calls below it.
_SLOTS = 2**15


def call_with_room(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=_SLOTS)


def _attach_frames(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    seams.wrap(convert_frame, "_compile", call_with_room)


def _attach_graphs(cache: Cache, compile_fx: ModuleType, seams: Seams) -> None:
    # A backward is compiled later, and outside of any frame of Dynamo's.
    seams.wrap(compile_fx, "_compile_fx_inner", call_with_room)


LAYER = Layer(
    "frame_stack",
    {"torch._dynamo.convert_frame": _attach_frames, "torch._inductor.compile_fx": _attach_graphs},
)
