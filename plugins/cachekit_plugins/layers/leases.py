"""Where a graph's lease begins and ends: within one call of torch's compiler, with no user code."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer
from cachekit.key import Key
from cachekit.seams import Seams
from cachekit_plugins.layers import ranks

_TRACING, _COMPILING = 0, 1  # The stages: AOTAutograd, and Inductor.


def claim(cache: Cache, key: Key) -> None:
    if key.kind == "fx" and not ranks.waiting_could_hang():
        cache.leases.claim(key, stage=_COMPILING)


def share(cache: Cache, key: Key, look_again: Callable[[], object]) -> None:
    if ranks.waiting_could_hang():
        return
    if key.kind == "aot":
        # A training entry comes only with the holder's first backward, so one wait is all it is
        # worth. Its FX graph is there by then; or, if the holder died, is taken over at that stage.
        cache.leases.share(key, look_again, stage=_TRACING, holders=1, costly=False)
    else:
        cache.leases.share(key, look_again, stage=_COMPILING, holders=2)


def _attach(cache: Cache, compile_fx: ModuleType, seams: Seams) -> None:
    def scoped(original: Any, *args: Any, **kwargs: Any) -> Any:
        with cache.leases.scope():
            return original(*args, **kwargs)

    seams.wrap(compile_fx, "compile_fx", scoped)
    seams.wrap(compile_fx, "_compile_fx_inner", scoped)  # A backward enters here, later.


LAYER = Layer("leases", {"torch._inductor.compile_fx": _attach})
