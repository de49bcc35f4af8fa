"""A remote cache for torch.compile: compile once, start warm everywhere.

The names in `__all__` are the public surface. Every submodule is private.
"""

# torch imports this package on every `import torch`, so each name is loaded on first use.
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cachekit.cache import Cache
    from cachekit.codec import dumps, loads
    from cachekit.errors import CachekitError, EntryError, Refused, SettingsError, StoreError
    from cachekit.events import Event
    from cachekit.handles import Token
    from cachekit.hookspecs import hookimpl
    from cachekit.layer import Layer
    from cachekit.runtime import disable, enable, flush, stats
    from cachekit.store import Store

__version__ = "0.1.0"

__all__ = [
    "Cache",
    "CachekitError",
    "EntryError",
    "Event",
    "Layer",
    "Refused",
    "SettingsError",
    "Store",
    "StoreError",
    "Token",
    "disable",
    "dumps",
    "enable",
    "flush",
    "hookimpl",
    "loads",
    "stats",
]

_EXPORTS = {
    "cache": ("Cache",),
    "codec": ("dumps", "loads"),
    "errors": ("CachekitError", "EntryError", "Refused", "SettingsError", "StoreError"),
    "events": ("Event",),
    "handles": ("Token",),
    "hookspecs": ("hookimpl",),
    "layer": ("Layer",),
    "runtime": ("disable", "enable", "flush", "stats"),
    "store": ("Store",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"cachekit.{module}"), name)
    raise AttributeError(f"module 'cachekit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
