"""Keeps a directory store within its size and its lifetime, least recently used first."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator

TEMPORARY_PREFIX = ".cachekit-tmp-"
_STAMP = ".cachekit-size"  # Holds the size at the last scan plus what was written since.
_SCAN_EVERY_SECONDS = 86400
_ABANDONED_AFTER_SECONDS = 3600
_TRIM_TO = 0.8  # Of the cap, so that the next scan is many writes away.


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            os.unlink(path)


class Trimmer:
    """Writers that race may lose each other's additions to the size; the next scan corrects it."""

    def __init__(self, root: str, max_size: int) -> None:
        self._root = root
        self._max_size = max_size

    def after_write(
        self, size: int, ttl: int | None, publish: Callable[[str, bytes], None]
    ) -> None:
        stamp = os.path.join(self._root, _STAMP)
        try:
            with open(stamp, "rb") as file:
                total, scanned = map(int, file.read(100).split())
        except (OSError, ValueError):
            total, scanned = 0, 0
        total += size
        now = int(time.time())
        if total > self._max_size or now - scanned >= min(_SCAN_EVERY_SECONDS, ttl or 2**62):
            total, scanned = self._trim(ttl), now
        with contextlib.suppress(PermissionError):  # Another user's, in a sticky folder.
            publish(stamp, b"%d %d" % (total, scanned))

    def _trim(self, ttl: int | None) -> int:
        now = time.time()
        kept = []
        for path, used, size in self._scan():
            temporary = os.path.basename(path).startswith(TEMPORARY_PREFIX)
            lifetime = _ABANDONED_AFTER_SECONDS if temporary else ttl
            if lifetime and now - used > lifetime:
                _evict(path)
            elif not temporary:
                kept.append((used, size, path))
        total = sum(size for _, size, _ in kept)
        if total > self._max_size:
            for _, size, path in sorted(kept):
                if total <= self._max_size * _TRIM_TO:
                    break
                _evict(path)
                total -= size
        return total

    def _scan(self) -> Iterator[tuple[str, float, int]]:
        for item in stored_items(self._root):
            with contextlib.suppress(FileNotFoundError):
                status = item.stat(follow_symlinks=False)
                yield item.path, status.st_mtime, 0 if item.is_dir() else status.st_size


def stored_items(root: str) -> Iterator["os.DirEntry[str]"]:
    """Only what a store made: the user may have named a folder that holds other things."""
    for shard in sorted(os.listdir(root)) if os.path.exists(root) else ():
        if re.fullmatch(r"[0-9a-f]{2}", shard):
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                os.scandir(os.path.join(root, shard)) as items,
            ):
                yield from [i for i in items if i.name.startswith(("cachekit+", TEMPORARY_PREFIX))]


def _evict(path: str) -> None:
    with contextlib.suppress(PermissionError):
        remove(path)
