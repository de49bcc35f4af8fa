"""Replaces the many collections of a start, which free little, by as few as free the same.

A program may count on those collections without knowing it, as when it has dropped a model that is
in a reference cycle. So what is put off here is made up for by one full collection.
"""

import contextlib
import gc
import resource
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Patches, Seams
from cachekit_plugins.common.dynamo_frames import backend_of, is_inductor
from cachekit_plugins.common.graph_activity import GraphActivity

PATCHES = Patches()
# This many new objects are about 15 MB. Python makes a full collection about once in so many.
_RAISED_THRESHOLD = 100_000
_LARGE_PROCESS_KB = 2_000_000


def _holds_much_memory() -> bool:
    is_large = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > _LARGE_PROCESS_KB
    torch = sys.modules["torch"]
    return is_large or torch.cuda.is_initialized() or torch.xpu.is_initialized()


class Threshold:
    """The collector's threshold, which is raised while Dynamo works on a frame."""

    def __init__(self) -> None:
        self._frames = 0
        self._usual: int | None = None
        self._has_made_up = False

    @contextlib.contextmanager
    def raised(self) -> Iterator[None]:
        self._frames += 1
        usual = gc.get_threshold()[0]
        if 0 < usual < _RAISED_THRESHOLD:
            self._usual = usual
            gc.set_threshold(_RAISED_THRESHOLD)
        try:
            yield
        finally:
            self._frames -= 1
            if not self._frames:
                # A full collection takes a quarter of a second, which a small process is spared.
                # This may be the second time: torch 2.16 puts back the threshold that it found.
                self.restore(collect=_holds_much_memory())
                self._usual = None

    def restore(self, *, collect: bool = True) -> None:
        """Collect as usual again. A real compile needs that: its garbage may hold large tensors."""
        # A threshold that the user has set meanwhile stays.
        if self._usual and gc.get_threshold()[0] == _RAISED_THRESHOLD:
            gc.set_threshold(self._usual)
            if collect and gc.isenabled() and not self._has_made_up:
                # One full collection is enough, since stock torch's later compiles would not cause
                # another.
                self._has_made_up = True
                gc.collect()


def _attach(cache: Cache, _: ModuleType, seams: Seams) -> None:
    cache.state(GraphActivity).on_miss(seams, cache.state(Threshold).restore)


@PATCHES.wrap("torch._dynamo.convert_frame:_compile")
def _compile_frame(
    cache: Cache,
    original: Any,
    code: Any,
    globals: Any,
    locals: Any,
    builtins: Any,
    closure: Any,
    compiler_fn: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Collects garbage less often while a frame may still hit."""
    may_hit = is_inductor(backend_of(compiler_fn))
    with cache.state(Threshold).raised() if may_hit else contextlib.nullcontext():
        return original(code, globals, locals, builtins, closure, compiler_fn, *args, **kwargs)


LAYER = Layer("gc_tuning", {"gc": _attach}, patches=PATCHES, needs=("graphs",))
