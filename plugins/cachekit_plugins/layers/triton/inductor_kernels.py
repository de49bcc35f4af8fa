"""Whole compiled Triton kernels, so that a slightly changed model compiles only what is new."""

import functools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from types import ModuleType
from typing import Any

from cachekit import Cache, Claim, Files, Kind, Layer, Snapshot
from cachekit_plugins.common import switches
from cachekit_plugins.fingerprints import builds
from cachekit_plugins.layers.tuning import best_configs

# After a miss, Triton's own files may still hit. The lease and the gate are theirs.
_TOPICS = ("torch", "triton", "libdevice", "all_gpus", "kernel_patches")
KERNEL = Kind("kernel", _TOPICS, None, is_gated=False, is_explained=False, is_for_gpu=True)
LAYER = Layer("kernels", kinds=[KERNEL], needs=("folder_trust",))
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
    if knobs is None or device == "cpu":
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


def _store(
    cache: Cache, claim: Claim, check: Callable[[], None], kernel: Any, seconds: float | None = None
) -> None:
    def snapshot() -> Snapshot:
        check()
        return cache.serialize(kernel)

    if getattr(kernel, "compile_results", None):
        claim.store(snapshot, seconds)


def _store_when_ready(future: Any, store: Callable[[Any, float], None]) -> None:
    """torch keeps this very future for the next to ask for the kernel, so we change it in place."""
    finish = future.result_fn

    @functools.cache
    def finish_and_store() -> Any:
        kernel = finish()
        _, microseconds = future.future.result()
        store(kernel, microseconds / 1e6)
        return kernel

    future.result_fn = finish_and_store


def _finished_future(module: ModuleType, source_code: str, kernel: Any) -> Any:
    """What a worker would have returned. Callers rely on that type while the pool is in use."""
    task: Future[tuple[Any, int]] = Future()
    task.set_result((kernel, 0))

    def result() -> Any:
        module.CompiledTritonKernels.remove_future(source_code)
        return kernel

    return module.LambdaFuture(result, future=task)


@LAYER.wrap(
    "torch._inductor.async_compile:AsyncCompile.triton",
    requires="LambdaFuture _load_triton_kernel_from_source CompiledTritonKernels.save",
)
def _triton(
    cache: Cache,
    module: ModuleType,
    original: Any,
    self: Any,
    kernel_name: str,
    source_code: str,
    device_str: str = "cuda",
) -> Any:
    """Serves a whole kernel, or has it compiled and stored."""

    def identify() -> Iterator[str]:
        # The source holds the device index, so a kernel never comes back for another device.
        yield from (kernel_name, source_code)
        yield repr([getattr(module.config, name, None) for name in _LAUNCHER_CONFIG])

    pending = module.CompiledTritonKernels
    if pending.get(source_code) is not None or _should_bypass(device_str):
        return original(self, kernel_name, source_code, device_str)
    restore = functools.partial(_restore, cache, module, kernel_name, source_code)
    claim = cache.claim(KERNEL, kernel_name, identify, restore, subject=source_code)
    if claim.begin():
        pending.save(source_code, _finished_future(module, source_code, claim.value))
    if claim.hit or claim.key is None:
        return original(self, kernel_name, source_code, device_str)
    with builds.of_inductor_kernels().watching() as check:
        result = original(self, kernel_name, source_code, device_str)
    store = functools.partial(_store, cache, claim, check)
    if isinstance(result, module.LambdaFuture):
        _store_when_ready(result, store)
    else:
        store(result)
    return result
