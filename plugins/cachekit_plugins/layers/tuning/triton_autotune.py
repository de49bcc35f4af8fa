"""The winners of `@triton.autotune`.

Only the timings are stored. The winner is taken from the live list of configurations, which may
hold hooks and dtypes that Triton's own file cannot. Triton's key leaves out constexprs, so ours
also holds the key of each configuration's binary.
"""

import contextlib
import json
import math
import os
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Files, Layer, Seams, Stage
from cachekit_plugins.common import switches
from cachekit_plugins.handles.triton_objects import jit_function_in
from cachekit_plugins.layers.tuning import benchmark_leases, tuning_effects

_FILE = "timings.json"
_SWITCH = "cache_results"


def _wanted() -> bool:
    declined = os.environ.get("TRITON_CACHE_AUTOTUNING", "1").lower() in ("0", "false", "off")
    return not (declined or switches.tuning_switched_off() or switches.triton_redirected())


def _binary_of(tuner: Any, config: Any) -> str:
    """Triton's own key for the binary that `config` gives with this call's arguments."""
    from triton.runtime import Heuristics, driver
    from triton.runtime.jit import compute_cache_key

    function, inner = jit_function_in(tuner), tuner.fn
    positional = list(tuner.nargs.values())
    named = {**tuner.cachekit_keywords, **config.all_kwargs()}
    while inner is not function:
        for name, heuristic in inner.values.items() if isinstance(inner, Heuristics) else ():
            named[name] = heuristic({**tuner.nargs, **named})
        inner = inner.fn
    for name in ("grid", "warmup"):
        named.pop(name, None)
    binder = function.device_caches[driver.active.get_current_device()][-1]
    _, specialization, options = binder(*positional, **named)
    return str(compute_cache_key({}, specialization, options))


def _load_onto_the_device(tuner: Any, config: Any) -> None:
    """Raises what a launch would, such as `OutOfResources`, and runs nothing."""
    named = {**tuner.cachekit_keywords, **config.all_kwargs()}
    if config.pre_hook:  # It may set the shape of a tensor descriptor's block.
        config.pre_hook({**tuner.nargs, **named})
    kernel = tuner.fn.run(*tuner.nargs.values(), **named | {"warmup": True})
    if kernel is not None:
        kernel._init_handles()


def _has_failed(timing: Any) -> bool:
    return not math.isfinite(timing[0] if isinstance(timing, list | tuple) else timing)


@contextlib.contextmanager
def _watching(cache: Cache, tuner: Any) -> Iterator[list[Any]]:
    """Yields what the benchmarks return. A configuration that does not compile or fit has none."""
    do_bench, results = tuner.do_bench, []

    def watched(*args: Any, **kwargs: Any) -> Any:
        cache.leases.heartbeat()
        results.append(do_bench(*args, **kwargs))
        return results[-1]

    tuner.do_bench = watched
    try:
        yield results
    finally:
        tuner.do_bench = do_bench


def _attach(cache: Cache, autotuner: ModuleType, seams: Seams) -> None:
    def prune_configs(original: Any, self: Any, kwargs: dict[str, Any]) -> Any:
        configs = original(self, kwargs)
        if len(configs) > 1:  # Triton goes on to the next function, which does not get these.
            self.cachekit_keywords = kwargs
        return configs

    def check_disk_cache(
        original: Any, self: Any, tuning_key: Any, configs: list[Any], bench_fn: Callable[[], None]
    ) -> bool:
        def identify() -> Iterator[str]:
            yield from (jit_function_in(self).cache_key, str(tuning_key))
            yield from (f"{config} {_binary_of(self, config)}" for config in configs)

        def restore(files: Files) -> bool:
            timings = dict(zip(configs, json.loads(files[_FILE]), strict=True))
            best = min(timings, key=timings.__getitem__)
            if _has_failed(timings[best]):
                raise ValueError("its winner has no timing")
            _load_onto_the_device(self, best)
            self.cache[tuning_key], self.configs_timings = best, timings
            return True

        def benchmark() -> None:
            started = time.monotonic()
            with _watching(cache, self) as results:
                bench_fn()
            if key and results and not any(map(_has_failed, results)):
                cache.save(key, snapshot, time.monotonic() - started)

        def snapshot() -> Files:
            return {_FILE: json.dumps([self.configs_timings[c] for c in configs]).encode()}

        def is_known() -> bool:
            if key and cache.load(key, restore):
                return True
            with benchmark_leases.measuring(cache, key, restore, Stage.TUNING) as is_restored:
                if is_restored:
                    return True
                if vars(self).get(_SWITCH):  # The user wants Triton's own file as well.
                    return bool(original(self, tuning_key, configs, benchmark))
                benchmark()
                return False

        name, is_shared = self.base_fn.__name__, len(configs) > 1 and _wanted()
        try:
            key = cache.key("triton_autotune", name, identify) if is_shared else None
            if was_known := is_known():
                best, keywords = self.cache[tuning_key], self.cachekit_keywords
                tuning_effects.repeat_tritons(self, configs, best, keywords)
            return was_known
        finally:
            self.cachekit_keywords = None  # They hold the call's tensors.

    def remember_switch(self: Any, value: bool) -> None:
        vars(self)[_SWITCH] = value

    seams.wrap(autotuner.Autotuner, "prune_configs", prune_configs)
    seams.wrap(autotuner.Autotuner, "check_disk_cache", check_disk_cache)
    # Triton asks only when it is about to benchmark. A property also reaches the kernels that were
    # defined before the cache was turned on.
    seams.set(autotuner.Autotuner, _SWITCH, property(lambda _: True, remember_switch))


LAYER = Layer("triton_autotune", {"triton.runtime.autotuner": _attach})
