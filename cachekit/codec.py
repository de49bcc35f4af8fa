"""`dumps` and `loads`: one object as one sealed entry, with no store."""

import os
from typing import Any

from cachekit import entry, handles, plugins, settings
from cachekit.errors import EntryError
from cachekit.header import make_header
from cachekit.messages import describe
from cachekit.reasons import Miss

STATE_FILE = "state.pickle"
_KEY = "cachekit:object"


def dumps(obj: object) -> bytes:
    """Strip the handles from a copy of `obj` and seal it, signed if a secret is configured.

    Raises `Refused`, with the path of the field, if a part of `obj` cannot leave this process.
    """
    state, stripped = handles.strip(obj, _plugins())
    header = make_header(_KEY, "object", type(obj).__qualname__, stripped=stripped)
    return entry.encode(header, {STATE_FILE: state}, *_secret_and_limit())


def loads(blob: bytes) -> Any:
    """The object in a blob from `dumps`, with new handles. Raises `EntryError`.

    Like pickle, this runs code that the writer chose: without a secret, load only what you trust.
    """
    if not isinstance(blob, bytes | bytearray | memoryview):
        raise TypeError(f"loads takes bytes, not {type(blob).__name__}")
    try:
        files = entry.decode(bytes(blob), _KEY, *_secret_and_limit()).files
    except EntryError as error:
        raise EntryError(f"cannot load this blob: {error}", error.reason) from None
    try:
        return handles.rehydrate(files[STATE_FILE], _plugins())
    except Exception as error:
        raise EntryError(f"cannot load this blob: {describe(error)}", Miss.UNLOADABLE) from error


def _plugins() -> plugins.Plugins:
    found = plugins.installed()
    found.require_all_loaded()
    return found


def _secret_and_limit() -> tuple[bytes | None, int]:
    return settings.load_secret(os.environ), settings.Settings.max_entry_size
