"""Keeps Inductor's compile workers unstarted until something misses. Each would import torch."""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer
from cachekit.seams import Seams


class _Pool:
    def __init__(self) -> None:
        self.awake = False
        self.put_off: dict[str, Callable[[], object]] = {}


_pool = _Pool()
_kernel_is_built: ContextVar[bool] = ContextVar("cachekit_kernel_is_built", default=False)


def wake() -> None:
    """Do now what torch asked for earlier."""
    _pool.awake = True
    while _pool.put_off:
        _pool.put_off.popitem()[1]()


def _once_awake(name: str, call: Callable[[], object]) -> None:
    _pool.put_off[name] = call
    if _pool.awake:
        wake()


def _attach(cache: Cache, module: ModuleType, seams: Seams) -> None:
    def wakeup(original: Any, cls: Any) -> None:
        _once_awake("wakeup", lambda: original(cls))

    def maybe_warm_pool(original: Any) -> None:
        _once_awake("warm", original)

    def use_process_pool(original: Any, cls: Any) -> Any:
        if _kernel_is_built.get() and not _pool.awake:
            return False  # As when the pool is not ready yet: torch goes on in this process.
        wake()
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
