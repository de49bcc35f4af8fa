"""What a file that a build reads counts by."""

import functools
import hashlib
import io
import os
import stat
import time

from cachekit import digest
from cachekit_plugins.layers.native import elf

_LARGE = 4 << 20
_SETTLED_NS = 2 * 10**9  # A file can change twice within one tick of its file system's clock.
Stamp = list[int]


def stamp(path: str) -> Stamp | None:
    """It changes whenever the file does. It is None if there is no such file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    fields = [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]
    return fields if stat.S_ISREG(status.st_mode) else None


def of(path: str) -> str | None:
    if (found := stamp(path)) is None:
        return None
    is_settled = time.time_ns() - found[0] > _SETTLED_NS
    return (_digest if is_settled else _digest.__wrapped__)(path, *found)


@functools.cache
def _digest(path: str, changed: int, modified: int, size: int, inode: int) -> str:
    with io.FileIO(path) as file:
        # A toolchain and torch's libraries are 2 GB, which would take longer than many a build.
        # The linker takes only names from a library, and no two releases have one layout.
        if size > _LARGE and ".dynamic" in (table := elf.sections(file)):
            names = (".note.gnu.build-id", ".dynstr", ".gnu.version")
            parts = [elf.read(file, table[name]) for name in names if name in table]
            return digest(str(size), repr(table), *parts)[:32]
        file.seek(0)
        return hashlib.sha256(file.readall()).hexdigest()[:32]
