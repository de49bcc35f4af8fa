"""Keeps Inductor's compile workers unstarted until something misses. Each would import torch."""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Patches, Seams
from cachekit_plugins.common.context import setting
from cachekit_plugins.common.graph_activity import GraphActivity

PATCHES = Patches()
_kernel_is_built: ContextVar[bool] = ContextVar("cachekit_kernel_is_built", default=False)


class _Pool:
    """The calls by which torch would have started its workers, held back until one is needed."""

    def __init__(self) -> None:
        self.awake = False
        self._deferred: dict[str, Callable[[], object]] = {}

    def defer(self, name: str, call: Callable[[], object]) -> None:
        self._deferred[name] = call
        if self.awake:
            self.wake()

    def wake(self) -> None:
        self.awake = True
        while self._deferred:
            self._deferred.popitem()[1]()


@PATCHES.wrap(
    "torch._inductor.async_compile:AsyncCompile.wakeup", requires="CompiledTritonKernels.get"
)
def _wakeup(cache: Cache, original: Any, cls: Any) -> None:
    """Puts off waking the workers."""
    cache.state(_Pool).defer("wakeup", lambda: original(cls))


@PATCHES.wrap("torch._inductor.async_compile:maybe_warm_pool")
def _maybe_warm_pool(cache: Cache, original: Any) -> None:
    """Puts off starting the workers."""
    cache.state(_Pool).defer("warm", original)


@PATCHES.wrap("torch._inductor.async_compile:AsyncCompile.use_process_pool")
def _use_process_pool(cache: Cache, original: Any, cls: Any) -> Any:
    """Starts the workers for the first kernel that has to be built."""
    if _kernel_is_built.get() and not cache.state(_Pool).awake:
        # torch then goes on in this process, as it does while the pool is not ready.
        return False
    cache.state(_Pool).wake()
    return original(cls)


@PATCHES.wrap("torch._inductor.async_compile:AsyncCompile.triton")
def _triton(
    module: ModuleType,
    original: Any,
    self: Any,
    kernel_name: str,
    source_code: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Notes whether this kernel is built already."""
    with setting(_kernel_is_built, module.CompiledTritonKernels.get(source_code) is not None):
        return original(self, kernel_name, source_code, *args, **kwargs)


def _attach(cache: Cache, module: ModuleType, seams: Seams) -> None:
    cache.state(GraphActivity).on_miss(seams, cache.state(_Pool).wake)


LAYER = Layer("idle_workers", {"torch._inductor.async_compile": _attach}, patches=PATCHES)
