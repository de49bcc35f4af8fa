"""The winners of `@triton.autotune`.

Only the timings are stored. The winner is taken from the live list of configurations, which may
hold hooks and dtypes that Triton's own file cannot.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer
from cachekit.entry import Files
from cachekit.seams import Seams
from cachekit_plugins import switches
from cachekit_plugins.handles.triton_objects import jit_function_in

_FILE = "timings.json"
_SWITCH = "cache_results"


def _wanted() -> bool:
    declined = os.environ.get("TRITON_CACHE_AUTOTUNING", "1").lower() in ("0", "false", "off")
    return not (declined or switches.tuning_switched_off() or switches.triton_redirected())


def _attach(cache: Cache, autotuner: ModuleType, seams: Seams) -> None:
    def check_disk_cache(
        original: Any, self: Any, tuning_key: Any, configs: list[Any], bench_fn: Callable[[], None]
    ) -> bool:
        def identify() -> Iterator[str]:
            yield from (jit_function_in(self).cache_key, str(tuning_key))
            yield from (str(config) for config in configs)

        def restore(files: Files) -> bool:
            timings = dict(zip(configs, json.loads(files[_FILE]), strict=True))
            self.cache[tuning_key] = min(timings, key=timings.__getitem__)
            self.configs_timings = timings
            return True

        def benchmark() -> None:
            started = time.monotonic()
            bench_fn()
            if key:
                cache.save(key, snapshot, time.monotonic() - started)

        def snapshot() -> Files:
            return {_FILE: json.dumps([self.configs_timings[c] for c in configs]).encode()}

        key = cache.key("triton_autotune", self.base_fn.__name__, identify) if _wanted() else None
        if key and cache.load(key, restore):
            return True
        if vars(self).get(_SWITCH):  # The user wants Triton's own file as well.
            return bool(original(self, tuning_key, configs, benchmark))
        benchmark()
        return False

    def remember_switch(self: Any, value: bool) -> None:
        vars(self)[_SWITCH] = value

    seams.wrap(autotuner.Autotuner, "check_disk_cache", check_disk_cache)
    # Triton asks only when it is about to benchmark. A property also reaches the kernels that were
    # defined before the cache was turned on.
    seams.set(autotuner.Autotuner, _SWITCH, property(lambda _: True, remember_switch))


LAYER = Layer("triton_autotune", {"triton.runtime.autotuner": _attach})
