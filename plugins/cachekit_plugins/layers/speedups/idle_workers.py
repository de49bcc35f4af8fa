"""Keeps Inductor's compile workers unstarted until something misses. Each would import torch."""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams
from cachekit_plugins.common.graph_activity import GraphActivity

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


def _attach(cache: Cache, module: ModuleType, seams: Seams) -> None:
    pool = cache.state(_Pool)
    cache.state(GraphActivity).on_miss(seams, pool.wake)

    def wakeup(original: Any, cls: Any) -> None:
        pool.defer("wakeup", lambda: original(cls))

    def maybe_warm_pool(original: Any) -> None:
        pool.defer("warm", original)

    def use_process_pool(original: Any, cls: Any) -> Any:
        if _kernel_is_built.get() and not pool.awake:
            # torch then goes on in this process, as it does while the pool is not ready.
            return False
        pool.wake()
        return original(cls)

    def triton(
        original: Any, self: Any, kernel_name: str, source_code: str, *args: Any, **kwargs: Any
    ) -> Any:
        reset = _kernel_is_built.set(module.CompiledTritonKernels.get(source_code) is not None)
        try:
            return original(self, kernel_name, source_code, *args, **kwargs)
        finally:
            _kernel_is_built.reset(reset)

    seams.require(module.CompiledTritonKernels, "get")
    seams.wrap(module, "maybe_warm_pool", maybe_warm_pool)
    seams.wrap(module.AsyncCompile, "wakeup", wakeup)
    seams.wrap(module.AsyncCompile, "use_process_pool", use_process_pool)
    seams.wrap(module.AsyncCompile, "triton", triton)


LAYER = Layer("idle_workers", {"torch._inductor.async_compile": _attach})
