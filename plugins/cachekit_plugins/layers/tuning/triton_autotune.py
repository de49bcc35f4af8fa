"""The winners of `@triton.autotune`.

Only the timings are stored. The winner is taken from the live list of configurations, which may
hold hooks and dtypes that Triton's own file cannot. Triton's key leaves out constexprs, so ours
also holds the key of each configuration's binary.
"""

import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

from cachekit import Cache, Files, Layer, Stage
from cachekit_plugins.common import switches
from cachekit_plugins.handles.triton_objects import jit_function_in
from cachekit_plugins.layers.tuning import measurements, tuning_effects

WINNER = measurements.kind("triton_autotune", Stage.TUNING, "triton", "gpu")
LAYER = Layer("triton_autotune", kinds=[WINNER])
_FILE = "timings.json"
_SWITCH = "cache_results"


def _wanted() -> bool:
    declined = os.environ.get("TRITON_CACHE_AUTOTUNING", "1").lower() in ("0", "false", "off")
    return not (declined or switches.triton_redirected())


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
def _watching(tuner: Any) -> Iterator[list[Any]]:
    """Yields what the benchmarks return. A configuration that does not compile or fit has none."""
    do_bench, results = tuner.do_bench, []

    def watched(*args: Any, **kwargs: Any) -> Any:
        results.append(do_bench(*args, **kwargs))
        return results[-1]

    tuner.do_bench = watched
    try:
        yield results
    finally:
        tuner.do_bench = do_bench


@LAYER.wrap("triton.runtime.autotuner:Autotuner.prune_configs")
def _prune_configs(original: Any, self: Any, kwargs: dict[str, Any]) -> Any:
    """Keeps the call's keywords, which the next step does not get."""
    configs = original(self, kwargs)
    if len(configs) > 1:  # Triton goes on to the next function, which does not get these.
        self.cachekit_keywords = kwargs
    return configs


@LAYER.wrap("triton.runtime.autotuner:Autotuner.check_disk_cache")
def _check_disk_cache(
    cache: Cache,
    original: Any,
    self: Any,
    tuning_key: Any,
    configs: list[Any],
    bench_fn: Callable[[], None],
) -> bool:
    """Serves the timings of a kernel's configurations, or has them measured and stored."""

    def identify() -> Iterator[str]:
        yield from (jit_function_in(self).cache_key, str(tuning_key))
        yield from (f"{config} {_binary_of(self, config)}" for config in configs)

    def restore(files: Files) -> None:
        timings = dict(zip(configs, json.loads(files[_FILE]), strict=True))
        best = min(timings, key=timings.__getitem__)
        if _has_failed(timings[best]):
            raise ValueError("its winner has no timing")
        _load_onto_the_device(self, best)
        self.cache[tuning_key], self.configs_timings = best, timings

    def benchmark() -> None:
        with _watching(self) as results:
            bench_fn()
        if claim and results and not any(map(_has_failed, results)):
            timings = [self.configs_timings[config] for config in configs]
            claim.store(lambda: {_FILE: json.dumps(timings).encode()})

    is_shared = len(configs) > 1 and _wanted()
    claim = cache.claim(WINNER, self.base_fn.__name__, identify, restore) if is_shared else None
    try:
        with claim or contextlib.nullcontext():
            is_known = bool(claim and claim.hit)
            wants_tritons_file = vars(self).get(_SWITCH) and not (claim and claim.revocation)
            if not is_known and wants_tritons_file:
                is_known = original(self, tuning_key, configs, benchmark)
            elif not is_known:
                benchmark()
        if is_known:
            best, keywords = self.cache[tuning_key], self.cachekit_keywords
            tuning_effects.repeat_tritons(self, configs, best, keywords)
        return bool(is_known)
    finally:
        self.cachekit_keywords = None  # They hold the call's tensors.


@LAYER.patches.set(f"triton.runtime.autotuner:Autotuner.{_SWITCH}")
def _always_on() -> property:
    """Makes Triton ask its cache before it benchmarks, also for a kernel defined earlier."""
    return property(lambda _: True, lambda self, value: vars(self).update({_SWITCH: value}))
