"""A lease is a file that names its holder. It lapses when it has not been rewritten in time."""

import os
import time

from cachekit import digest
from cachekit_plugins.stores.directory.directory_files import TEMPORARY_PREFIX, Folder, remove

_ATTEMPTS = 20


def acquire(folder: Folder, key: str, holder: str, seconds: float) -> str:
    path = folder.path_of(key)
    for _ in range(_ATTEMPTS):
        current, age = _read(folder, path)
        if current is None:
            if folder.create(path, holder.encode()):
                return holder
        elif current != holder and abs(age) < seconds:
            return current
        elif current == holder or _may_take_over(folder, key, current, age / seconds):
            folder.replace(path, holder.encode())
            return holder
        time.sleep(0.002)
    return current or holder


def release(folder: Folder, key: str, holder: str) -> None:
    if _read(folder, folder.path_of(key))[0] == holder:
        remove(folder.path_of(key))


def _may_take_over(folder: Folder, key: str, lapsed_holder: str, terms: float) -> bool:
    """Elect one of all who find a lease lapsed. If it dies, a later round elects again."""
    ballot = TEMPORARY_PREFIX + digest(key, lapsed_holder, str(int(terms // 4)))
    return folder.create(os.path.join(os.path.dirname(folder.path_of(key)), ballot), b"")


def _read(folder: Folder, path: str) -> tuple[str | None, float]:
    """Return its holder, and its age in seconds."""
    found = folder.read(path, 256)
    if found is None:
        return None, 0.0
    return found[0].decode("ascii", "replace"), time.time() - found[1].st_mtime
