"""Where leases begin and end: within one compile or one benchmark, and never around a step."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, TypeVar

from cachekit import Cache, Layer, turns
from cachekit.entry import Files
from cachekit.key import Key
from cachekit.lease import Stage
from cachekit.seams import Seams
from cachekit_plugins.layers import ranks

T = TypeVar("T")


def claim(cache: Cache, key: Key) -> None:
    """A process that is to trace a graph will miss its FX graph too."""
    if key.kind == "fx" and cache.leases.holds_any() and not ranks.waiting_could_hang():
        cache.leases.claim(key, stage=Stage.COMPILING)


def share(cache: Cache, key: Key, look_again: Callable[[], object]) -> None:
    if ranks.waiting_could_hang():
        return
    if key.kind == "aot":
        # A training entry comes only with the holder's first backward, so one wait is all it is
        # worth. Its FX graph is there by then; or, if the holder died, is taken over at that stage.
        cache.leases.share(key, look_again, stage=Stage.TRACING, holders=1, costly=False)
    else:
        cache.leases.share(key, look_again, stage=Stage.COMPILING, holders=2)


@contextlib.contextmanager
def measuring(
    cache: Cache, key: Key | None, restore: Callable[[Files], T], stage: Stage
) -> Iterator[T | None]:
    """Around a benchmark and the saving of its result. Yields another process's result, if any."""
    with cache.leases.scope():
        yield take_turn(cache, key, restore, stage) if key else None


def take_turn(cache: Cache, key: Key, restore: Callable[[Files], T], stage: Stage) -> T | None:
    """For a caller that has opened the scope itself."""
    if stage == Stage.CHOOSING and ranks.waiting_could_hang():
        return None
    _finish_queued_work()
    return turns.load_measurement(cache, key, restore, stage)


def _finish_queued_work() -> None:
    """The benchmark would wait for it too, but with the lease, and a collective may be among it."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        for index in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
            torch.cuda.synchronize(index)


def _attach(cache: Cache, compile_fx: ModuleType, seams: Seams) -> None:
    def scoped(original: Any, *args: Any, **kwargs: Any) -> Any:
        with cache.leases.scope():
            return original(*args, **kwargs)

    seams.wrap(compile_fx, "compile_fx", scoped)
    seams.wrap(compile_fx, "_compile_fx_inner", scoped)  # A backward enters here, later.


LAYER = Layer("leases", {"torch._inductor.compile_fx": _attach})
