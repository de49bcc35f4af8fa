"""The leases on benchmarks, by which one process measures and the others take its result."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import TypeVar

from cachekit import Cache, Files, Key, Stage, provisional
from cachekit_plugins.layers.safety import rank_sync

T = TypeVar("T")


@contextlib.contextmanager
def measuring(
    cache: Cache, key: Key | None, restore: Callable[[Files], T], stage: Stage
) -> Iterator[T | None]:
    """Wrap a benchmark and the saving of its result. It yields another process's result, if any."""
    with cache.leases.scope():
        yield wait_for_result(cache, key, restore, stage) if key else None


def wait_for_result(
    cache: Cache, key: Key, restore: Callable[[Files], T], stage: Stage
) -> T | None:
    """Like `measuring`, for a caller that has opened the lease scope itself."""
    if stage == Stage.CHOOSING and rank_sync.waiting_could_hang():
        return None
    _finish_queued_work()
    result = provisional.load_measurement(cache, key, restore, stage)
    if result is None:
        provisional.require_warm(cache, key)
    return result


def _finish_queued_work() -> None:
    """The benchmark would wait for it too, but with the lease, and a collective may be among it."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        for index in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
            torch.cuda.synchronize(index)
