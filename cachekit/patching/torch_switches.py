"""PyTorch's own remote cache switches: what turns us on, and what they must not reach."""

import contextlib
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


def on_torch_switch(start: Callable[[], None]) -> Callable[[], None]:
    """Call `start` before the first compile with a switch on. Returns a function that cancels."""
    seams = Seams()

    # With `options=`, torch applies them and calls this function again.
    def compile_fx(original: Any, *args: Any, **kwargs: Any) -> Any:
        if any(getattr(sys.modules.get(config), name, None) for config, name in _SWITCHES):
            seams.undo()
            start()
        return original(*args, **kwargs)

    def attach(module: ModuleType) -> None:
        with contextlib.suppress(SeamMismatch):
            seams.wrap(module, "compile_fx", compile_fx)

    stop_watching = when_imported("torch._inductor.compile_fx", attach)

    def cancel() -> None:
        stop_watching()
        seams.undo()

    return cancel


def block_torch_redis(remote_cache: ModuleType, seams: Seams) -> None:
    """Keep torch's own Redis client out of it, even where we have had to turn ourselves off.

    It would load unsigned pickles and write to the store, whatever the user's settings say.
    """

    def create_cache(original: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        return original(key, *args, **kwargs) if kwargs.get("local_cache_cls") else None

    seams.wrap(remote_cache, "create_cache", create_cache)


def block_torch_redis_for_good() -> None:
    def attach(module: ModuleType) -> None:
        with contextlib.suppress(SeamMismatch):
            block_torch_redis(module, Seams())

    when_imported("torch._inductor.remote_cache", attach)
