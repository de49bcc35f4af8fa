"""Inductor tunes a kernel at its first launch. Of processes that get there together, one does."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from cachekit import Cache, Event, Layer, Miss, Seams, Stage
from cachekit_plugins.layers.tuning import benchmark_leases, best_configs


def _launch_with(kernel: Any, record: dict[str, Any]) -> bool:
    """Give a loaded kernel the winner in `record`. Return False if the record is not for it."""
    from torch._inductor.runtime.autotune_cache import _load_cached_autotuning

    if kernel.inductor_meta.get("coordinate_descent_tuning") and not record.get(
        "found_by_coordesc"
    ):
        return False
    configs = [launcher.config for launcher in kernel.launchers]
    configs_hash = best_configs.tuning_of(kernel).configs_hash
    best = _load_cached_autotuning(record, configs_hash, configs, kernel.inductor_meta)
    if best is None:
        return False
    best_configs.narrow(kernel, best, lambda: kernel._reload_kernel())
    (result,) = kernel.compile_results
    loaded = [launcher for launcher in kernel.launchers if launcher.config is result.config]
    kernel.launchers = loaded[:1] or [result.make_launcher()]
    return True


def _attach(cache: Cache, heuristics: ModuleType, seams: Seams) -> None:
    def tune_once(kernel: Any, tune: Callable[[], None], args: Any) -> None:
        """Leaves the kernel with one launcher: that of whichever process tuned it first."""
        if kernel.inductor_meta.get("combo_tuning_groups"):
            tune()  # Its tuning has a further step, which no one lease could span.
            return
        key = best_configs.key_for(cache, best_configs.tuning_of(kernel))
        with benchmark_leases.measuring(cache, key, best_configs.decode, Stage.TUNING) as theirs:
            if theirs and _launch_with(kernel, theirs):
                kernel.reset_to_zero_args(*args)  # Tuning would have ended with this.
                return
            if key:
                cache.emit(Event("miss", key.kind, str(key), key.name, Miss.ABSENT.value))
            winners: list[dict[str, Any]] = []
            reset = best_configs.unpublished.set(winners)
            try:
                tune()
            finally:
                best_configs.unpublished.reset(reset)
            has_failed = kernel.launchers[0] in getattr(kernel, "benchmark_failure_reasons", ())
            if key and winners and not has_failed:
                best_configs.publish(cache, key, winners[-1])

    def autotune_to_one_config(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        def tune() -> None:
            original(self, *args, **kwargs)
            # torch would do this next, and its first winner already claims to come from a descent.
            meta, (first,) = self.inductor_meta, self.launchers
            if meta.get("coordinate_descent_tuning") and not meta.get("combo_tuning_groups"):
                self.launchers = [self.coordinate_descent_tuning(first, *args, **kwargs)]

        tune_once(self, tune, args)

    def descend(original: Any, self: Any, launcher: Any, *args: Any, **kwargs: Any) -> Any:
        def tune() -> None:
            self.launchers = [original(self, launcher, *args, **kwargs)]

        if best_configs.unpublished.get() is None:
            tune_once(self, tune, args)
        else:
            tune()
        return self.launchers[0]

    def bench(original: Any, *args: Any, **kwargs: Any) -> Any:
        cache.leases.heartbeat()
        return original(*args, **kwargs)

    seams.require(heuristics.CachingAutotuner, "coordinate_descent_tuning")
    seams.wrap(heuristics.CachingAutotuner, "autotune_to_one_config", autotune_to_one_config)
    seams.wrap(heuristics.CachingAutotuner, "_coordinate_descent_tuning", descend)
    seams.wrap(heuristics.CachingAutotuner, "bench", bench)


LAYER = Layer(
    "first_launch", {"torch._inductor.runtime.triton_heuristics": _attach}, needs=("best_configs",)
)
