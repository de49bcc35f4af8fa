"""A remote cache for torch.compile: compile once, start warm everywhere.

The names in `__all__` are the public API. `cachekit.testing` is public too, `cachekit.provisional`
may change in any release, and every other submodule is private.
"""

# torch imports this package on every `import torch`, so each name is loaded on first use.
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cachekit.api.cache import Cache, Claim, Gate, Leases, Lookup, Snapshot
    from cachekit.api.events import Event
    from cachekit.api.kind import Kind, Stage
    from cachekit.api.layer import Layer
    from cachekit.api.patches import Patch, Patches
    from cachekit.api.store import Store
    from cachekit.codec import dumps, loads
    from cachekit.config.settings import Settings
    from cachekit.engine.leases import LeaseBusy
    from cachekit.errors import CachekitError, EntryError, Refused, SettingsError, StoreError
    from cachekit.format.entry import Entry, Files
    from cachekit.format.key import Key, digest, digest_facts
    from cachekit.handles import Token
    from cachekit.hookspecs import hookimpl
    from cachekit.patching.seams import PassThrough, SeamMismatch, Seams
    from cachekit.reporting.reporter import NotWarm
    from cachekit.runtime import disable, enable, flush, stats
    from cachekit.util.reasons import Miss, Skip
    from cachekit.util.version import __version__ as __version__

__all__ = [
    "Cache",
    "CachekitError",
    "Claim",
    "Entry",
    "EntryError",
    "Event",
    "Files",
    "Gate",
    "Key",
    "Kind",
    "Layer",
    "LeaseBusy",
    "Leases",
    "Lookup",
    "Miss",
    "NotWarm",
    "PassThrough",
    "Patch",
    "Patches",
    "Refused",
    "SeamMismatch",
    "Seams",
    "Settings",
    "SettingsError",
    "Skip",
    "Snapshot",
    "Stage",
    "Store",
    "StoreError",
    "Token",
    "digest",
    "digest_facts",
    "disable",
    "dumps",
    "enable",
    "flush",
    "hookimpl",
    "loads",
    "stats",
]

_EXPORTS = {
    "api.cache": ("Cache", "Claim", "Gate", "Leases", "Lookup", "Snapshot"),
    "api.kind": ("Kind", "Stage"),
    "api.events": ("Event",),
    "api.layer": ("Layer",),
    "api.patches": ("Patch", "Patches"),
    "api.store": ("Store",),
    "codec": ("dumps", "loads"),
    "config.settings": ("Settings",),
    "engine.leases": ("LeaseBusy",),
    "errors": ("CachekitError", "EntryError", "Refused", "SettingsError", "StoreError"),
    "format.entry": ("Entry", "Files"),
    "format.key": ("Key", "digest", "digest_facts"),
    "handles": ("Token",),
    "hookspecs": ("hookimpl",),
    "patching.seams": ("PassThrough", "SeamMismatch", "Seams"),
    "reporting.reporter": ("NotWarm",),
    "runtime": ("disable", "enable", "flush", "stats"),
    "util.reasons": ("Miss", "Skip"),
    "util.version": ("__version__",),
}


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"cachekit.{module}"), name)
    raise AttributeError(f"module 'cachekit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})
