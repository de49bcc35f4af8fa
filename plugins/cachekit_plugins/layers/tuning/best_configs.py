"""The best launch configuration of an Inductor kernel, from autotuning or coordinate descent."""

import json
import os
import re
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Files, Key, Layer, Miss, Seams, digest, provisional
from cachekit_plugins.common import switches
from cachekit_plugins.layers.tuning import tuning_effects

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


def key_for(cache: Cache, tuning: Any) -> Key | None:
    subject = getattr(tuning, "cachekit_subject", None)
    if subject is None or switches.tuning_switched_off():
        return None
    name, identity, tag = subject
    # The first launch may be on a thread that does not see the tag of the compiling one.
    reset = switches.from_parent.set(switches.Ambient(tag, disabled=False))
    try:
        return cache.key("best_config", name, lambda: (identity, tuning.configs_hash))
    finally:
        switches.from_parent.reset(reset)


def decode(files: Files) -> dict[str, Any]:
    return dict(json.loads(files[_FILE]))


def _load(cache: Cache, key: Key) -> dict[str, Any] | None:
    """A miss is counted if the kernel comes to be tuned. One with one config never is."""
    with cache.lookup(key.kind) as lookup:
        try:
            if found := lookup.find(key):
                # Tuning runs at the first launch, after its graph's compile time has been taken.
                provisional.credit_once(cache, str(key), found.header["compile_seconds"])
                return decode(found.files)
        except (ValueError, TypeError, KeyError) as error:
            lookup.reject(Miss.UNLOADABLE, provisional.describe(error))
        provisional.defer_miss(lookup)
    return None


def publish(cache: Cache, key: Key, record: dict[str, Any]) -> None:
    seconds = record.get("time_taken_ms", 0) / 1000
    cache.save(key, lambda: {_FILE: json.dumps(record).encode()}, seconds)


def _identity(inductor_meta: dict[str, Any], filename: str) -> str:
    """The same for one kernel on each GPU of a machine, so that ranks share a winner."""
    try:
        with open(filename, encoding="utf-8") as file:
            kernel = _DEVICE_INDEX.sub(r"\1", file.read().strip())
    except OSError:
        kernel = os.path.basename(filename)
    return digest(kernel, str(inductor_meta.get("backend_hash")), switches.ambient().tag)


def _attach_cache(cache: Cache, module: ModuleType, seams: Seams) -> None:
    def create(original: Any, inductor_meta: Any, filename: str, configs_hash: str) -> Any:
        tuning = original(inductor_meta, filename, configs_hash)
        remote = inductor_meta.get("autotune_remote_cache")
        if remote is False or (tuning is None and not remote):
            return tuning
        tuning = tuning or module.AutotuneCache(configs_hash)
        name = inductor_meta.get("kernel_name", "kernel")
        # This is plain data, since it travels with the kernel from a worker and inside entries.
        tuning.cachekit_subject = (name, _identity(inductor_meta, filename), switches.ambient().tag)
        return tuning

    def read(original: Any, self: Any) -> Any:
        best = original(self)
        key = key_for(cache, self)
        if key and best is not None:
            cache.touch(key)
        elif key:
            best = _load(cache, key)
            if best is not None and hasattr(self, "_record_artifact"):
                self._record_artifact(dict(best))  # Mega-Cache must see the result too.
        return best

    def save(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        key = key_for(cache, self)
        if key is None:
            return
        with cache.suppress_errors("best_config", "store a tuning result"):
            # A stand-in with no local file, whose remote cache hands us what torch would write.
            written: dict[str, Any] = {}
            stand_in = module.AutotuneCache(self.configs_hash)
            stand_in.remote_cache = (_Collector(written), "")
            original.__wrapped__(stand_in, *args, **kwargs)
            if (so_far := unpublished.get()) is None:
                publish(cache, key, written)
            else:
                so_far.append(written)

    seams.require(module.AutotuneCache, "read_best", "remote_cache")
    seams.wrap(module.AutotuneCache, "create", create)
    seams.wrap(module.AutotuneCache, "_read", read)
    seams.wrap(module.AutotuneCache, "save", save)


class _Collector:
    """Takes the place of torch's remote cache, and keeps what torch writes to it."""

    def __init__(self, into: dict[str, Any]) -> None:
        self._into = into

    def put(self, key: str, data: dict[str, Any]) -> None:
        self._into.update(data)


def _attach_kernels(cache: Cache, heuristics: ModuleType, seams: Seams) -> None:
    def recheck_autotune_cache(original: Any, self: Any, reload_kernel_from_src: Any) -> None:
        if not hasattr(tuning_of(self), "cachekit_subject"):
            original(self, reload_kernel_from_src)
        else:
            adopt(self, reload_kernel_from_src)

    def dynamic_scale_rblock(original: Any, self: Any) -> None:
        # torch 2.11 adds a candidate even to a known winner, and then benchmarks the two.
        if (self.autotune_cache_info or {}).get("autotune_cache_state") != "hit":
            original(self)

    tuning_effects.attach_inductors(heuristics, seams)
    seams.require(heuristics.CachingAutotuner, "_precompile_config")
    seams.wrap(heuristics.CachingAutotuner, "recheck_autotune_cache", recheck_autotune_cache)
    seams.wrap(heuristics.CachingAutotuner, "_dynamic_scale_rblock", dynamic_scale_rblock)


LAYER = Layer(
    "best_configs",
    {
        "torch._inductor.runtime.autotune_cache": _attach_cache,
        "torch._inductor.runtime.triton_heuristics": _attach_kernels,
    },
    needs=("workers",),
)
