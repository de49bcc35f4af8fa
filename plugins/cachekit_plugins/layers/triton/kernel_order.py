"""Without compile workers, goes on to the next kernel while another process builds this one."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams
from cachekit.provisional import LeaseBusy

# Generated code is written for futures, and waits for them at its end. Other callers may not be.
_loading_module: ContextVar[bool] = ContextVar("cachekit_loading_module", default=False)
_MARK = "cachekit_deferred"


def _attach_modules(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    def load_by_key_path(original: Any, *args: Any, **kwargs: Any) -> Any:
        reset = _loading_module.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _loading_module.reset(reset)

    seams.wrap(codecache.PyCodeCache, "load_by_key_path", load_by_key_path)


def _attach_kernels(cache: Cache, module: ModuleType, seams: Seams) -> None:
    def defer(build: Callable[[], Any]) -> Any:
        @functools.cache
        def result() -> Any:
            kernel = build()  # The workers may have started in the meantime.
            return kernel.result() if isinstance(kernel, module.CodeCacheFuture) else kernel

        future = module.LambdaFuture(result)
        setattr(future, _MARK, True)
        return future

    def triton(original: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            with cache.leases.scope(blocking=not _loading_module.get()):
                return original(*args, **kwargs)
        except LeaseBusy:
            return defer(functools.partial(original, *args, **kwargs))

    def wait(original: Any, self: Any, scope: dict[str, Any]) -> None:
        # torch looks for futures only if it has workers.
        for name, value in list(scope.items()):
            if isinstance(value, module.LambdaFuture) and hasattr(value, _MARK):
                scope[name] = value.result()
        original(self, scope)

    seams.require(module, "LambdaFuture", "CodeCacheFuture")
    seams.wrap(module.AsyncCompile, "wait", wait)
    seams.wrap(module.AsyncCompile, "triton", triton)


LAYER = Layer(
    "kernel_order",
    {
        "torch._inductor.codecache": _attach_modules,
        "torch._inductor.async_compile": _attach_kernels,
    },
)
