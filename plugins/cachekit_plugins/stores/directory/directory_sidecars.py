"""The one file that holds the hints and the lifetimes of an entry and all its variants."""

import math
import os
import re
import time
from collections.abc import Callable

from cachekit_plugins.stores import hint_documents
from cachekit_plugins.stores.directory.directory_files import Folder, key_of
from cachekit_plugins.stores.hint_documents import Document

PREFIX = ".cachekit-meta-"
# These sections lie beside the sets. Each maps a key to a number.
_LIFETIMES = "lifetimes"
_UNRECORDED = "unrecorded"  # The item was written by a release that kept no lifetimes.
_DAMAGED = "damaged"
_WRITTEN = "written"
_ENTRY = r"(cachekit:1:[^:]+):{}([a-z0-9_]+:[0-9a-f]{{40}})(?:\.[0-9a-f]{{16}})?"
_ENTRY_KEY = re.compile(_ENTRY.format(""))
_HINT_KEY = re.compile(_ENTRY.format("hint:(?:use|variants|needs|built|seen):"))


def holds(key: str) -> bool:
    """Whether this is a hint about one entry, which is kept in that entry's sidecar."""
    return _HINT_KEY.fullmatch(key) is not None


def owner_of(key: str) -> str:
    """The key after which the sidecar for `key` is named."""
    match = _ENTRY_KEY.fullmatch(key) or _HINT_KEY.fullmatch(key)
    return f"{match[1]}:{match[2]}" if match else key


def key_of_file(name: str) -> str:
    """Return the key of a value's file, or the owner of a sidecar."""
    return name.removeprefix(PREFIX).replace("=", ":") if name.startswith(PREFIX) else key_of(name)


def use_hint(key: str) -> str:
    return ":".join([*key.split(":")[:3], "hint", "use", *key.split(":")[3:]])


def sets_in(sidecar: Document) -> list[str]:
    return list(filter(holds, sidecar))


def items_in(owner: str, sidecar: Document) -> set[str]:
    """The keys of all the files that this sidecar may be about."""
    suffixes = {s for key in sidecar if ":hint:variants:" in key for s in sidecar[key]}
    used = {key.replace(":hint:use:", ":") for key in sidecar if ":hint:use:" in key}
    return {owner, *sidecar.get(_LIFETIMES, ()), *used, *(f"{owner}.{s}" for s in suffixes)}


def is_damaged(sidecar: Document) -> bool:
    return _DAMAGED in sidecar


def lifetime(sidecar: Document, key: str, unrecorded: float) -> float:
    """Return the seconds for which an item lives after its last use. In doubt they are infinite."""
    if is_damaged(sidecar):
        return math.inf
    seconds = sidecar.get(_LIFETIMES, {}).get(key, unrecorded)
    return max(seconds, unrecorded) if key in sidecar.get(_UNRECORDED, {}) else seconds


def extend_life(sidecar: Document, key: str, ttl: int | None, *, exists: bool) -> None:
    lifetimes = sidecar.setdefault(_LIFETIMES, {})
    if exists and key not in lifetimes:
        sidecar.setdefault(_UNRECORDED, {})[key] = 1
    if not exists:  # This renews a leftover sidecar, which a trim would take for abandoned.
        sidecar[_WRITTEN] = {"": time.time()}
    lifetimes[key] = max(lifetimes.get(key, 0), ttl or math.inf)


def forget_life(sidecar: Document, key: str) -> None:
    for section in (_LIFETIMES, _UNRECORDED):
        hint_documents.remove(sidecar, section, [key])
    sidecar.pop(_WRITTEN, None)


class Sidecars:
    """Reads and changes the sidecars of a folder."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder

    def read(self, key: str) -> Document:
        try:
            found = self._folder.read(self._path(key), hint_documents.LARGEST_BYTES)
        except PermissionError:
            return _parse(b"")
        return _parse(found and found[0])

    def update(self, key: str, edit: Callable[[Document], object]) -> None:
        def change(data: bytes | None) -> bytes | None:
            edit(sidecar := _parse(data))
            return hint_documents.dump("", sidecar)

        self._folder.modify(self._path(key), hint_documents.LARGEST_BYTES, change)

    def _path(self, key: str) -> str:
        # It has other separators, so that a pattern for the names of entries does not match it.
        shard, name = os.path.split(self._folder.path_of(owner_of(key)))
        return os.path.join(shard, PREFIX + name.replace("+", "="))


def _parse(data: bytes | None) -> Document:
    """A damaged sidecar has lost its lifetimes, so it is marked, and its entries never expire."""
    sidecar = hint_documents.parse("", data)
    return {_DAMAGED: {"": 1}} if sidecar is None or "" in sidecar else sidecar
