"""`dumps` and `loads`: one object as one sealed entry, with no store."""

import os
from typing import Any

from cachekit import handles, plugin_manager, runtime
from cachekit.config import settings
from cachekit.errors import EntryError
from cachekit.format import entry, seal
from cachekit.format.header import make_header
from cachekit.util.messages import error_text
from cachekit.util.reasons import Miss

_KEY = "cachekit:object"
_MAX_SIZE = settings.Settings.max_entry_size


def dumps(obj: object) -> bytes:
    """Strip the handles from a copy of `obj` and seal it, signed if a secret is configured.

    Raises `Refused`, with the path of the field, if a part of `obj` cannot leave this process.
    """
    state, stripped = handles.strip(obj, _plugins())
    header = make_header(_KEY, "object", type(obj).__qualname__, stripped=stripped)
    return entry.encode(header, {handles.STATE_FILE: state}, _secret(), _MAX_SIZE)


def loads(blob: bytes) -> Any:
    """The object in a blob from `dumps`, with new handles. Raises `EntryError`.

    Like pickle, this runs code that the writer chose: without a secret, load only what you trust.
    """
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise TypeError(f"loads takes bytes, not {type(blob).__name__}")
    secret = _secret()
    try:
        files = entry.decode(bytes(blob), _KEY, secret, _MAX_SIZE).files
    except EntryError as error:
        raise EntryError(f"cannot load this blob: {error}", error.reason) from None
    try:
        return handles.rehydrate(files[handles.STATE_FILE], _plugins(), seal.signer_id(secret))
    except Exception as error:
        raise EntryError(f"cannot load this blob: {error_text(error)}", Miss.UNLOADABLE) from error


def _plugins() -> plugin_manager.PluginManager:
    found = plugin_manager.installed()
    found.require_all_loaded()
    return found


def _secret() -> bytes | None:
    """The running cache's comes first, since the file that it was read from may be gone."""
    return runtime.active_secret() or settings.load_secret(os.environ)
