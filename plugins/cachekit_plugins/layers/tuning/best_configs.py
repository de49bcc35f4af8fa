"""The best launch configuration of an Inductor kernel, from autotuning or coordinate descent."""

import json
import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType, SimpleNamespace
from typing import Any

from cachekit import Cache, Claim, Files, Layer, Stage, digest
from cachekit_plugins.common import switches
from cachekit_plugins.common.context import setting
from cachekit_plugins.layers.tuning import measurements, tuning_effects

# Compile workers read these, and cannot ask for the current device.
BEST_CONFIG = measurements.kind("best_config", Stage.TUNING, "torch", "all_gpus")
LAYER = Layer(
    "best_configs", patches=tuning_effects.PATCHES, kinds=[BEST_CONFIG], needs=("workers",)
)
_FILE = "best_config.json"
_DEVICE_INDEX = re.compile(r"(DeviceProperties\(type='\w+', index=)\w+")
# This collects what torch saves during one kernel's tuning. Only the last result is shared.
unpublished: ContextVar[list[dict[str, Any]] | None] = ContextVar("cachekit_winners", default=None)


def adopt(kernel: Any, reload_kernel: Callable[[], Any]) -> None:
    """Narrow a kernel that was stored before it was tuned down to its winner, if one is known.

    torch does so only for statically launched kernels, and on 2.11 forgets that a winner came from
    coordinate descent, which then runs again.
    """
    tuning = tuning_of(kernel)
    configs = [result.config for result in kernel.compile_results]
    if tuning is not None and (best := tuning.read_best(kernel.inductor_meta, configs)):
        narrow(kernel, best, reload_kernel)


def tuning_of(kernel: Any) -> Any:
    return getattr(kernel.save_cache_hook, "__self__", None)


def narrow(kernel: Any, best: Any, reload_kernel: Callable[[], Any]) -> None:
    from torch._inductor.runtime.runtime_utils import triton_config_to_hashable

    wanted = triton_config_to_hashable(best)
    for result in kernel.compile_results:
        if triton_config_to_hashable(result.config) == wanted:
            vars(result.config).update(vars(best))
            break
    else:
        if kernel.fn.fn is None:
            kernel.fn = reload_kernel().fn
        result = kernel._precompile_config(best)
    kernel.compile_results = [result]
    kernel.autotune_cache_info = {"autotune_cache_state": "hit", "best_config": wanted}


def decode(files: Files) -> dict[str, Any]:
    return dict(json.loads(files[_FILE]))


def claim_of(
    cache: Cache, tuning: Any, restore: Callable[[Files], object] = decode
) -> Claim | None:
    if not hasattr(tuning, "cachekit_subject"):
        return None
    name, identity, tag = tuning.cachekit_subject
    # The first launch may be on a thread that does not see the tag of the compiling one.
    with setting(switches.from_parent, switches.current()._replace(tag=tag)):
        return cache.claim(BEST_CONFIG, name, lambda: (identity, tuning.configs_hash), restore)


def publish(claim: Claim, record: dict[str, Any]) -> None:
    claim.store(lambda: {_FILE: json.dumps(record).encode()}, record.get("time_taken_ms", 0) / 1000)


def _identity(inductor_meta: dict[str, Any], filename: str) -> str:
    """The same for one kernel on each GPU of a machine, so that ranks share a winner."""
    try:
        with open(filename, encoding="utf-8") as file:
            kernel = _DEVICE_INDEX.sub(r"\1", file.read().strip())
    except OSError:
        kernel = os.path.basename(filename)
    return digest(kernel, str(inductor_meta.get("backend_hash")), switches.current().tag)


@LAYER.wrap(
    "torch._inductor.runtime.autotune_cache:AutotuneCache.create",
    requires="AutotuneCache.read_best AutotuneCache.remote_cache",
)
def _create(
    module: ModuleType, original: Any, inductor_meta: Any, filename: str, configs_hash: str
) -> Any:
    """Names the kernel that a record of tuning is for."""
    tuning = original(inductor_meta, filename, configs_hash)
    remote = inductor_meta.get("autotune_remote_cache")
    if remote is False or (tuning is None and not remote):
        return tuning
    tuning = tuning or module.AutotuneCache(configs_hash)
    name = inductor_meta.get("kernel_name", "kernel")
    # This is plain data, since it travels with the kernel from a worker and inside entries.
    tuning.cachekit_subject = (name, _identity(inductor_meta, filename), switches.current().tag)
    return tuning


@LAYER.wrap("torch._inductor.runtime.autotune_cache:AutotuneCache._read")
def _read(cache: Cache, original: Any, self: Any) -> Any:
    """Serves a winner that this disk lacks."""
    best, claim = original(self), claim_of(cache, self)
    if claim is None or (best is not None and claim.touch()):
        return best
    # A miss counts only if the kernel comes to be tuned.
    if claim.load() and hasattr(self, "_record_artifact"):
        self._record_artifact(dict(claim.value))  # Mega-Cache must see the result too.
    return claim.value


@LAYER.wrap("torch._inductor.runtime.autotune_cache:AutotuneCache.save")
def _save(
    cache: Cache, module: ModuleType, original: Any, self: Any, *args: Any, **kwargs: Any
) -> None:
    """Stores a winner."""
    original(self, *args, **kwargs)
    if (claim := claim_of(cache, self)) is None:
        return
    with cache.suppress_errors("best_config", "store a tuning result"):
        # A second cache object with no local file captures what torch would write.
        written: dict[str, Any] = {}
        recorder = module.AutotuneCache(self.configs_hash)
        recorder.remote_cache = (SimpleNamespace(put=lambda _, data: written.update(data)), "")
        original.__wrapped__(recorder, *args, **kwargs)
        if (so_far := unpublished.get()) is None:
            publish(claim, written)
        else:
            so_far.append(written)


@LAYER.wrap(
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.recheck_autotune_cache",
    upstream="https://github.com/pytorch/pytorch/issues/172819",
    requires="CachingAutotuner._precompile_config",
)
def _recheck_autotune_cache(original: Any, self: Any, reload_kernel_from_src: Any) -> None:
    """Takes a known winner for any kernel, also one from coordinate descent."""
    if not hasattr(tuning_of(self), "cachekit_subject"):
        original(self, reload_kernel_from_src)
    else:
        adopt(self, reload_kernel_from_src)


@LAYER.wrap(
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner._dynamic_scale_rblock",
    upstream="https://github.com/pytorch/pytorch/pull/181789",
)
def _dynamic_scale_rblock(original: Any, self: Any) -> None:
    """Adds no candidate to a known winner, which torch 2.11 would then benchmark."""
    if (self.autotune_cache_info or {}).get("autotune_cache_state") != "hit":
        original(self)
