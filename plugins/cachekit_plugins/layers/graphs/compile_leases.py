"""The leases on graphs. Each ends with the compile that took it, and never spans a step."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from cachekit import Cache, Key, Layer, Seams, Stage, provisional
from cachekit_plugins.common.graph_activity import GraphActivity
from cachekit_plugins.layers.safety import rank_sync


def look(cache: Cache, key: Key, search: Callable[[], object]) -> None:
    """Search for a graph. Where a miss is likely, ask for its lease in the same round trip."""
    # A process that is to trace a graph will miss its FX graph too.
    is_fx = key.kind == "fx"
    expect_miss = cache.leases.holds_any() if is_fx else cache.state(GraphActivity).latest_missed
    if expect_miss and not rank_sync.waiting_could_hang():
        provisional.look_and_acquire(
            cache, key, Stage.COMPILING if is_fx else Stage.TRACING, search
        )
    else:
        search()


def wait_or_acquire(cache: Cache, key: Key, look_again: Callable[[], object]) -> None:
    if rank_sync.waiting_could_hang():
        return
    if key.kind == "aot":
        # A training entry comes only with the holder's first backward, so one wait is all it is
        # worth. Its FX graph is there by then; or, if the holder died, is taken over at that stage.
        cache.leases.wait_or_acquire(key, look_again, stage=Stage.TRACING, holders=1, costly=False)
    else:
        cache.leases.wait_or_acquire(key, look_again, stage=Stage.COMPILING, holders=2)


def _attach(cache: Cache, compile_fx: ModuleType, seams: Seams) -> None:
    def scoped(original: Any, *args: Any, **kwargs: Any) -> Any:
        with cache.leases.scope():
            return original(*args, **kwargs)

    seams.wrap(compile_fx, "compile_fx", scoped)
    # A backward that is compiled later enters here.
    seams.wrap(compile_fx, "_compile_fx_inner", scoped)


LAYER = Layer("leases", {"torch._inductor.compile_fx": _attach})
