"""Keeps the garbage collector out of a warm start, where it takes long and frees little."""

import contextlib
import gc
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams, provisional
from cachekit_plugins.common.dynamo_frames import backend_of, is_inductor
from cachekit_plugins.common.graph_activity import GraphActivity

# Python 3.12 starts with a few hundred frozen objects. A user's `gc.freeze()` leaves far more.
_FROZEN_BY_PYTHON = 10_000
_RAISED_THRESHOLD = 100_000  # This many new objects between collections are about 15 MB.


@contextlib.contextmanager
def paused() -> Iterator[None]:
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        # Counting the frozen objects visits each of them, which a small import is not worth.
        if (
            gc.get_count()[0] > _RAISED_THRESHOLD // 10
            and gc.get_freeze_count() < _FROZEN_BY_PYTHON
        ):
            # This moves the new objects to the oldest generation without visiting them. Otherwise
            # the collections that we skipped would only come later.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


class Threshold:
    """The collector's threshold, which is raised while Dynamo works on a frame."""

    def __init__(self) -> None:
        self._frames: list[None] = []
        self._usual: list[int] = []

    @contextlib.contextmanager
    def raised(self) -> Iterator[None]:
        self._frames.append(None)
        usual = gc.get_threshold()[0]
        if 0 < usual < _RAISED_THRESHOLD:
            self._usual = [usual]
            gc.set_threshold(_RAISED_THRESHOLD)
        try:
            yield
        finally:
            self._frames.pop()
            if not self._frames:
                # This may be the second time: torch 2.16 puts back the threshold that it found.
                self.restore()
                self._usual = []

    def restore(self) -> None:
        """Collect as usual again. A real compile needs that: its garbage may hold large tensors."""
        if self._usual and gc.get_threshold()[0] == _RAISED_THRESHOLD:  # A user's value stays.
            gc.set_threshold(*self._usual)


def _attach_imports(cache: Cache, _: ModuleType, seams: Seams) -> None:
    seams.on_undo(provisional.around_compiler_imports(paused))
    cache.state(GraphActivity).on_miss(seams, cache.state(Threshold).restore)


def _attach_frames(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    threshold = cache.state(Threshold)

    def compile_frame(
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
        may_hit = is_inductor(backend_of(compiler_fn))
        with threshold.raised() if may_hit else contextlib.nullcontext():
            return original(code, globals, locals, builtins, closure, compiler_fn, *args, **kwargs)

    seams.wrap(convert_frame, "_compile", compile_frame)


LAYER = Layer(
    "gc_tuning",
    {"gc": _attach_imports, "torch._dynamo.convert_frame": _attach_frames},
    needs=("graphs",),
)
