"""PyTorch's own remote cache switches: what turns us on, and what they must not reach."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from cachekit.patching.import_watch import when_imported
from cachekit.patching.seams import SeamMismatch, Seams

_SWITCHES = (
    ("torch._inductor.config", "fx_graph_remote_cache"),
    ("torch._inductor.config", "autotune_remote_cache"),
    ("torch._functorch.config", "enable_remote_autograd_cache"),
)
_COMPILES = (
    ("torch._dynamo.convert_frame", "_compile"),
    ("torch._inductor.compile_fx", "compile_fx"),
)


def on_torch_switch(start: Callable[[], None]) -> Callable[[], None]:
    """Call `start` before the first compile with a switch on. Returns a function that cancels."""
    seams = Seams()

    def start_if(is_on: bool) -> bool:
        if is_on:
            cancel()
            start()
        return is_on

    def guard(name: str, module: ModuleType) -> None:
        def call(original: Any, *args: Any, **kwargs: Any) -> Any:
            switches = (getattr(sys.modules.get(config), it, None) for config, it in _SWITCHES)
            # The layers have to see the whole of a compile, so it begins again under their patches.
            return (getattr(module, name) if start_if(any(switches)) else original)(*args, **kwargs)

        with contextlib.suppress(SeamMismatch):
            seams.wrap(module, name, call)

    def apply_options(original: Any, self: Any, options: Any) -> Any:
        result = original(self, options)
        start_if(any(self.config.get(name) for _, name in _SWITCHES))
        return result

    def cancel() -> None:
        for stop in stops:
            stop()
        seams.undo()

    with contextlib.suppress(SeamMismatch):
        seams.wrap(
            sys.modules["torch"]._TorchCompileInductorWrapper, "apply_options", apply_options
        )
    stops = [when_imported(module, functools.partial(guard, name)) for module, name in _COMPILES]
    return cancel


def without_torch_redis(original: Any, key: str, *args: Any, **kwargs: Any) -> Any:
    """Keeps out torch's own Redis client, which loads unsigned pickles and always writes."""
    return original(key, *args, **kwargs) if kwargs.get("local_cache_cls") else None


def block_torch_redis_for_good() -> None:
    """This is for where the cache has had to turn itself off."""

    def attach(module: ModuleType) -> None:
        with contextlib.suppress(SeamMismatch):
            Seams().wrap(module, "create_cache", without_torch_redis)

    when_imported("torch._inductor.remote_cache", attach)
