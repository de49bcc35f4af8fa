"""Whether Inductor pads a matrix product, and the timings behind that decision."""

import math
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Key, Seams, Stage
from cachekit_plugins.common import scopes, switches
from cachekit_plugins.layers.tuning import benchmark_leases
from cachekit_plugins.layers.tuning.measurements import decode, encode

_deciding: ContextVar[bool] = ContextVar("cachekit_deciding", default=False)


def _is_measured(value: object) -> bool:
    return not isinstance(value, float) or math.isfinite(value)


def attach_table(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    def decision_key(local: Any, names: tuple[str, ...]) -> Key | None:
        if switches.tuning_switched_off():
            return None
        return cache.key("decision", str(names[0]), lambda: (local.system["hash"], repr(names)))

    def lookup_decision(original: Any, self: Any, *keys: str) -> Any:
        value = original(self, *keys)
        if value is None and keys and (key := decision_key(self, keys)):
            value = cache.load(key, decode)
            if value is None and _deciding.get():
                value = benchmark_leases.wait_for_result(cache, key, decode, Stage.CHOOSING)
            return value if _is_measured(value) else None
        return value

    def set_decision(original: Any, self: Any, *keys: str, **kwargs: Any) -> None:
        original(self, *keys, **kwargs)
        if _is_measured(kwargs["value"]) and (key := decision_key(self, keys)):
            cache.save(key, lambda: encode(kwargs["value"]), 0.0)

    seams.wrap(codecache.LocalCache, "lookup", lookup_decision)
    seams.wrap(codecache.LocalCache, "set_value", set_decision)


def attach_pass(cache: Cache, pad_mm: ModuleType, seams: Seams) -> None:
    def should_pad(original: Any, *args: Any, **kwargs: Any) -> Any:
        with scopes.flagged(cache, _deciding):
            return original(*args, **kwargs)

    seams.wrap(pad_mm, "_should_pad", should_pad)
