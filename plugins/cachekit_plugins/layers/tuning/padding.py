"""Whether Inductor pads a matrix product, and the timings behind that decision."""

import math
from contextvars import ContextVar
from typing import Any

from cachekit import Cache, Claim, Patches, Stage
from cachekit_plugins.common.context import setting
from cachekit_plugins.layers.tuning import measurements
from cachekit_plugins.layers.tuning.measurements import decode, encode

PATCHES = Patches()
DECISION = measurements.kind("decision", Stage.CHOOSING, "torch", "gpu", "cpu_speed")
# While torch decides whether to pad, this has the claims on what it is about to measure.
_deciding: ContextVar[dict[tuple[str, ...], Claim] | None] = ContextVar(
    "cachekit_pad", default=None
)


def _is_measured(value: object) -> bool:
    return not isinstance(value, float) or math.isfinite(value)


def _claim(cache: Cache, local: Any, keys: tuple[str, ...]) -> Claim:
    return cache.claim(DECISION, str(keys[0]), lambda: (local.system["hash"], repr(keys)), decode)


@PATCHES.wrap("torch._inductor.codecache:LocalCache.lookup")
def _lookup(cache: Cache, original: Any, self: Any, *keys: str) -> Any:
    """Serves a decision or a timing that this disk lacks."""
    value = original(self, *keys)
    if not keys:
        return value
    claim = _claim(cache, self, keys)
    if value is not None and claim.touch():
        return value
    if (claims := _deciding.get()) is None:
        claim.load()
    elif not claim.begin():
        claims[keys] = claim
    return claim.value if _is_measured(claim.value) else None


@PATCHES.wrap("torch._inductor.codecache:LocalCache.set_value")
def _set_value(cache: Cache, original: Any, self: Any, *keys: str, **kwargs: Any) -> None:
    """Stores a decision or a timing."""
    original(self, *keys, **kwargs)
    if _is_measured(kwargs["value"]):
        claim = (_deciding.get() or {}).get(keys) or _claim(cache, self, keys)
        claim.store(lambda: encode(kwargs["value"]), 0.0)


@PATCHES.wrap("torch._inductor.fx_passes.pad_mm:_should_pad")
def _should_pad(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Bounds the lease of one decision."""
    with setting(_deciding, {}), cache.leases.scope():
        return original(*args, **kwargs)
