"""Drops what has outlived its own lifetime, and then the least recently used beyond the cap."""

import contextlib
import math
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator

from cachekit.provisional import DEFAULT_TTL
from cachekit_plugins.stores.directory import directory_lifetimes

TEMPORARY_PREFIX = ".cachekit-tmp-"
_OUR_PREFIXES = ("cachekit+", TEMPORARY_PREFIX, directory_lifetimes.PREFIX)
_STAMP = ".cachekit-size"  # It holds the size at the last scan plus what was written since.
_SCAN_EVERY_SECONDS = 86400
_ABANDONED_AFTER_SECONDS = 3600
# A trim goes down to this share of the cap, so that the next scan is many writes away.
_TRIM_TO = 0.8


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            os.unlink(path)


def remove_item(path: str) -> None:
    remove(path)
    remove(directory_lifetimes.record_of(path))


class Trimmer:
    """Writers that race may lose each other's additions to the size; the next scan corrects it."""

    def __init__(self, root: str, max_size: int, ttl: int | None) -> None:
        self._root = root
        self._max_size = max_size
        self._unrecorded_lifetime = max(DEFAULT_TTL, ttl or math.inf)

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
            total, scanned = self._trim(max(self._unrecorded_lifetime, ttl or math.inf)), now
        with contextlib.suppress(PermissionError):  # In a sticky folder, it may be another user's.
            publish(stamp, b"%d %d" % (total, scanned))

    def _trim(self, unrecorded_lifetime: float) -> int:
        now = time.time()
        kept, leftovers = [], set()
        for path, used, size in self._scan():
            if os.path.basename(path).startswith("."):
                if now - used > _ABANDONED_AFTER_SECONDS:
                    leftovers.add(path)
            elif now - used > directory_lifetimes.seconds(path, unrecorded_lifetime):
                _evict(path)
            else:
                kept.append((used, size, path))
        for path in leftovers.difference(directory_lifetimes.record_of(item) for *_, item in kept):
            # A writer may have claimed the record since the scan, so its age is read again.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                if now - os.lstat(path).st_mtime > _ABANDONED_AFTER_SECONDS:
                    remove(path)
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
    """Yield only what a store made, since the user's folder may hold other things."""
    for shard in sorted(os.listdir(root)) if os.path.exists(root) else ():
        if re.fullmatch(r"[0-9a-f]{2}", shard):
            with (
                contextlib.suppress(FileNotFoundError, NotADirectoryError),
                os.scandir(os.path.join(root, shard)) as items,
            ):
                yield from [i for i in items if i.name.startswith(_OUR_PREFIXES)]


def _evict(path: str) -> None:
    with contextlib.suppress(PermissionError):
        remove_item(path)
