"""Without compile workers, goes on to the next kernel while another process builds this one."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, LeaseBusy
from cachekit_plugins.common.context import setting

LAYER = Layer("kernel_order")
# Generated code is written for futures, and waits for them at its end. Other callers may not be.
_loading_module: ContextVar[bool] = ContextVar("cachekit_loading_module", default=False)
_MARK = "cachekit_deferred"


@LAYER.wrap("torch._inductor.codecache:PyCodeCache.load_by_key_path")
def _load_by_key_path(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes that generated code is running, which can wait for its kernels at its end."""
    with setting(_loading_module, True):
        return original(*args, **kwargs)


def _defer(module: ModuleType, build: Callable[[], Any]) -> Any:
    @functools.cache
    def result() -> Any:
        kernel = build()  # The workers may have started in the meantime.
        return kernel.result() if isinstance(kernel, module.CodeCacheFuture) else kernel

    future = module.LambdaFuture(result)
    setattr(future, _MARK, True)
    return future


@LAYER.wrap(
    "torch._inductor.async_compile:AsyncCompile.triton", requires="LambdaFuture CodeCacheFuture"
)
def _triton(cache: Cache, module: ModuleType, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Puts off a kernel that another process is building."""
    try:
        with cache.leases.scope(blocking=not _loading_module.get()):
            return original(*args, **kwargs)
    except LeaseBusy:
        return _defer(module, functools.partial(original, *args, **kwargs))


@LAYER.wrap("torch._inductor.async_compile:AsyncCompile.wait")
def _wait(module: ModuleType, original: Any, self: Any, scope: dict[str, Any]) -> None:
    """Finishes the kernels that were put off."""
    # torch looks for futures only if it has workers.
    for name, value in list(scope.items()):
        if isinstance(value, module.LambdaFuture) and hasattr(value, _MARK):
            scope[name] = value.result()
    original(self, scope)
