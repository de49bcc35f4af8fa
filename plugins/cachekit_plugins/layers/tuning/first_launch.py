"""Inductor tunes a kernel at its first launch. Of processes that get there together, one does."""

import functools
from collections.abc import Callable
from typing import Any

from cachekit import Cache, Files, Layer, Refused
from cachekit_plugins.common.context import setting
from cachekit_plugins.layers.tuning import best_configs

LAYER = Layer("first_launch", needs=("best_configs",))


def _launch_with_winner(kernel: Any, files: Files) -> None:
    from torch._inductor.runtime.autotune_cache import _load_cached_autotuning

    record, meta = best_configs.decode(files), kernel.inductor_meta
    if meta.get("coordinate_descent_tuning") and not record.get("found_by_coordesc"):
        raise Refused("its winner is not from a coordinate descent")
    configs = [launcher.config for launcher in kernel.launchers]
    configs_hash = best_configs.tuning_of(kernel).configs_hash
    if (best := _load_cached_autotuning(record, configs_hash, configs, meta)) is None:
        raise Refused("its winner is none of this kernel's configurations")
    best_configs.narrow(kernel, best, lambda: kernel._reload_kernel())
    (result,) = kernel.compile_results
    loaded = [launcher for launcher in kernel.launchers if launcher.config is result.config]
    kernel.launchers = loaded[:1] or [result.make_launcher()]


def _tune_once(cache: Cache, kernel: Any, tune: Callable[[], None], args: Any) -> None:
    """Leaves the kernel with one launcher: that of whichever process tuned it first."""
    restore = functools.partial(_launch_with_winner, kernel)
    claim = best_configs.claim_of(cache, best_configs.tuning_of(kernel), restore)
    # The tuning of a combo kernel has a further step, which no one lease could span.
    if claim is None or kernel.inductor_meta.get("combo_tuning_groups"):
        tune()
        return
    with claim:
        if claim.hit:
            kernel.reset_to_zero_args(*args)  # Tuning would have ended with this.
            return
        with setting(best_configs.unpublished, list[dict[str, Any]]()) as winners:
            tune()
        if winners and kernel.launchers[0] not in getattr(kernel, "benchmark_failure_reasons", ()):
            best_configs.publish(claim, winners[-1])


@LAYER.wrap(
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.autotune_to_one_config",
    requires="CachingAutotuner.coordinate_descent_tuning",
)
def _autotune_to_one_config(
    cache: Cache, original: Any, self: Any, *args: Any, **kwargs: Any
) -> None:
    """Lets one process tune the kernel, and the others take its winner."""

    def tune() -> None:
        original(self, *args, **kwargs)
        # Coordinate descent runs under the same lease, because torch already labels the first
        # winner as its result.
        meta, (first,) = self.inductor_meta, self.launchers
        if meta.get("coordinate_descent_tuning") and not meta.get("combo_tuning_groups"):
            self.launchers = [self.coordinate_descent_tuning(first, *args, **kwargs)]

    _tune_once(cache, self, tune, args)


@LAYER.wrap("torch._inductor.runtime.triton_heuristics:CachingAutotuner._coordinate_descent_tuning")
def _descend(
    cache: Cache, original: Any, self: Any, launcher: Any, *args: Any, **kwargs: Any
) -> Any:
    """Lets one process run the coordinate descent, and the others take its winner."""

    def tune() -> None:
        self.launchers = [original(self, launcher, *args, **kwargs)]

    if best_configs.unpublished.get() is None:
        _tune_once(cache, self, tune, args)
    else:
        tune()
    return self.launchers[0]
