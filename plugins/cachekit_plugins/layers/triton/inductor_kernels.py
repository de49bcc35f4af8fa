"""Whole compiled Triton kernels, so that a slightly changed model compiles only what is new."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from cachekit import Cache, Files, Key, Layer, Seams, Snapshot
from cachekit_plugins.common import switches
from cachekit_plugins.fingerprints import builds
from cachekit_plugins.layers.tuning import best_configs

# `precompile` reads these from Inductor's config. The rest is written into the kernel's source.
_LAUNCHER_CONFIG = (
    "cpp_wrapper",
    "use_static_triton_launcher",
    "static_launch_user_defined_triton_kernels",
    "strict_static_triton_launcher",
)


def _should_bypass(device: str) -> bool:
    from torch._inductor import config

    knobs: Any = sys.modules.get("triton.knobs")
    if knobs is None or device == "cpu" or switches.caches_disabled():
        return True
    # Each of these wants to see a real compile, or changes what kind of launcher is made.
    hooks = [getattr(knobs.runtime, f"launch_{when}_hook", None) for when in ("enter", "exit")]
    watched = (
        any(getattr(hook, "calls", hook) for hook in hooks)
        or getattr(knobs.runtime, "add_stages_inspection_hook", None)
        or getattr(config, "run_jit_post_compile_hook", False)
        or getattr(config.triton, "proton_profiling", False)
        or config.autotune_lookup_table
    )
    return bool(watched) or switches.triton_redirected() or switches.torch_is_freezing()


def _restore(cache: Cache, module: ModuleType, name: str, source_code: str, files: Files) -> Any:
    """All the way to loaded launchers, so that a binary which will not load is a miss."""
    import torch

    kernel = cache.deserialize(files)
    compile_id = torch._guards.CompileContext.current_compile_id()
    kernel.set_compile_info(compile_id, getattr(module.V.graph, "is_backward", False))
    from_source = functools.partial(module._load_triton_kernel_from_source, name, source_code)
    reload_kernel = kernel._reload_kernel or from_source
    best_configs.adopt(kernel, reload_kernel)
    kernel.precompile(
        warm_cache_only=False,
        reload_kernel=reload_kernel,
        static_triton_bundle_key=module.CompiledTritonKernels.key(source_code),
    )
    return kernel


def _save(cache: Cache, key: Key, kernel: Any, seconds: float, check: Callable[[], None]) -> None:
    def snapshot() -> Snapshot:
        check()
        return cache.serialize(kernel)

    if getattr(kernel, "compile_results", None):
        cache.save(key, snapshot, seconds)


def _save_when_ready(cache: Cache, key: Key, future: Any, check: Callable[[], None]) -> None:
    """torch keeps this very future for the next to ask for the kernel, so we change it in place."""
    finish = future.result_fn

    @functools.cache
    def finish_and_save() -> Any:
        kernel = finish()
        _, microseconds = future.future.result()
        _save(cache, key, kernel, microseconds / 1e6, check)
        return kernel

    future.result_fn = finish_and_save


def _finished_future(module: ModuleType, source_code: str, kernel: Any) -> Any:
    """What a worker would have returned. Callers rely on that type while the pool is in use."""
    task: Future[tuple[Any, int]] = Future()
    task.set_result((kernel, 0))

    def result() -> Any:
        module.CompiledTritonKernels.remove_future(source_code)
        return kernel

    return module.LambdaFuture(result, future=task)


def _attach(cache: Cache, module: ModuleType, seams: Seams) -> None:
    seams.require(module, "V", "LambdaFuture", "config", "_load_triton_kernel_from_source")
    seams.require(module.CompiledTritonKernels, "key", "get", "save", "remove_future")
    pending = module.CompiledTritonKernels

    def triton(
        original: Any, self: Any, kernel_name: str, source_code: str, device_str: str = "cuda"
    ) -> Any:
        def identify() -> Iterator[str]:
            # The source holds the device index, so a kernel never comes back for another device.
            yield from (kernel_name, source_code)
            yield repr([getattr(module.config, name, None) for name in _LAUNCHER_CONFIG])

        key = None
        if pending.get(source_code) is None and not _should_bypass(device_str):
            key = cache.key("kernel", kernel_name, identify, source_code)
        restore = functools.partial(_restore, cache, module, kernel_name, source_code)
        kernel = key and cache.load(key, restore)
        if kernel is not None:
            pending.save(source_code, _finished_future(module, source_code, kernel))

        if key is None or kernel is not None:
            return original(self, kernel_name, source_code, device_str)
        started = time.monotonic()
        with builds.of_inductor_kernels().watching() as check:
            result = original(self, kernel_name, source_code, device_str)
        if isinstance(result, module.LambdaFuture):
            _save_when_ready(cache, key, result, check)
        else:
            _save(cache, key, result, time.monotonic() - started, check)
        return result

    seams.wrap(module.AsyncCompile, "triton", triton)


LAYER = Layer("kernels", {"torch._inductor.async_compile": _attach}, needs=("folder_trust",))
