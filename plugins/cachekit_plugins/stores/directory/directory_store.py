"""A store in a folder: one file per value, published by rename, so that no lock is needed.

A set is a folder of empty files. A file's modification time is its last use, and
`directory_lifetimes` says how long it lives after that.
"""

import contextlib
import errno
import os
import stat
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence

from cachekit import Store, StoreError, digest, provisional
from cachekit.provisional import DEFAULT_TTL, STORABLE
from cachekit_plugins.stores.directory import directory_lifetimes, directory_trim
from cachekit_plugins.stores.directory.directory_url import PRIVATE

_READ_CHUNK_BYTES = 256 * 1024
_LEASE_ATTEMPTS = 20
_COUNTS_LOCK_SECONDS = 0.5
_NO_SUCH_VALUE = (FileNotFoundError, NotADirectoryError)


class DirectoryStore(Store):
    """The store for a path or a `file://` URL."""

    def __init__(
        self, root: str, umask: int = PRIVATE, *, max_size: int, ttl: int | None = DEFAULT_TTL
    ) -> None:
        """`ttl` is this process's setting. It bears only on items with no recorded lifetime."""
        self._root = root
        self._umask = umask
        self._trimmer = directory_trim.Trimmer(root, max_size, ttl)

    def get(
        self, keys: Sequence[str], limit: int, progress: Callable[[], None]
    ) -> list[bytes | None]:
        with self._explained(writing=False):
            return [_read(self._path(key), limit, progress) for key in keys]

    def put(self, key: str, value: bytes, ttl: int | None) -> None:
        path = self._path(key)
        with self._explained(writing=True):
            self._extend_life(path, ttl)
            self._replace(path, value)
            # `doctor` writes hints, and must not apply its own size cap to the store of a job.
            if provisional.hint_purpose(key) is None:
                self._trimmer.after_write(len(value), ttl, self._publish)

    def touch(self, keys: Sequence[str], ttl: int | None) -> list[bool]:
        with self._explained(writing=True):
            return [self._touch(self._path(key), ttl) for key in keys]

    def delete(self, keys: Sequence[str]) -> None:
        with self._explained(writing=True):
            for key in keys:
                directory_trim.remove_item(self._path(key))

    def scan(self, prefix: str) -> Iterator[str]:
        start = prefix.replace(":", "+")
        with self._explained(writing=False):
            for item in directory_trim.stored_items(self._root):
                key = item.name.replace("+", ":")
                if item.name.startswith(start) and STORABLE.fullmatch(key):
                    yield key

    def peek(self, keys: Sequence[str], length: int) -> list[tuple[bytes, int] | None]:
        with self._explained(writing=False):
            return [_peek(self._path(key), length) for key in keys]

    def members(self, keys: Sequence[str], limit: int) -> list[dict[str, float]]:
        with self._explained(writing=False):
            return [
                {name.replace("+", ":"): added for name, added in _newest_first(path)[:limit]}
                for path in map(self._path, keys)
            ]

    def add_members(
        self, additions: Mapping[str, Sequence[str]], limit: int, ttl: int | None
    ) -> None:
        with self._explained(writing=True):
            for key, members in additions.items():
                folder = self._path(key)
                if os.path.isfile(folder):
                    directory_trim.remove(folder)
                # It may be evicted while we add to it.
                with contextlib.suppress(FileNotFoundError):
                    self._extend_life(folder, ttl)
                    self._make_folder(folder)
                    for member in members:
                        self._publish(os.path.join(folder, _file_name(member)), b"")
                for name, _ in _newest_first(folder)[limit:]:
                    directory_trim.remove(os.path.join(folder, name))

    def remove_members(self, removals: Mapping[str, Sequence[str]]) -> None:
        with self._explained(writing=True):
            for key, members in removals.items():
                folder = self._path(key)
                for name, _ in _newest_first(folder):
                    if name.replace("+", ":") in members:
                        directory_trim.remove(os.path.join(folder, name))
                with contextlib.suppress(OSError):  # This fails if members are left.
                    os.rmdir(folder)
                    directory_trim.remove(directory_lifetimes.record_of(folder))

    def add_counts(self, key: str, amounts: Mapping[str, float], ttl: int | None) -> None:
        lock, me = f"{key}:lock", uuid.uuid4().hex
        give_up = time.monotonic() + _COUNTS_LOCK_SECONDS  # Losing a count is better than stalling.
        while self.lease(lock, me, _COUNTS_LOCK_SECONDS) != me and time.monotonic() < give_up:
            time.sleep(0.002)
        try:
            super().add_counts(key, amounts, ttl)
        finally:
            self.release(lock, me)

    def lease(self, key: str, holder: str, seconds: float) -> str:
        """A file that names its holder. It lapses when it has not been rewritten for `seconds`."""
        path = self._path(key)
        with self._explained(writing=True):
            self._make_folder(os.path.dirname(path))
            for _ in range(_LEASE_ATTEMPTS):
                current, age = _read_lease(path)
                if current is None:
                    if self._publish_if_new(path, holder.encode()):
                        return holder
                elif current != holder and abs(age) < seconds:
                    return current
                elif current == holder or self._may_take_over(key, current, age, seconds):
                    self._replace(path, holder.encode())
                    return holder
                time.sleep(0.002)
        return current or holder

    def release(self, key: str, holder: str) -> None:
        with self._explained(writing=True):
            if _read_lease(self._path(key))[0] == holder:
                directory_trim.remove(self._path(key))

    def describe(self) -> dict[str, str]:
        facts = {"type": "directory", "eviction": "least recently used"}
        with contextlib.suppress(OSError):
            facts["permissions"] = stat.filemode(os.stat(self._root).st_mode)
        return facts

    def _touch(self, path: str, ttl: int | None) -> bool:
        exists = _mark_used(path)
        if exists:
            self._extend_life(path, ttl)
        return exists

    def _extend_life(self, path: str, ttl: int | None) -> None:
        self._make_folder(os.path.dirname(path))
        # In a shared folder, it may be another user's file.
        with contextlib.suppress(PermissionError):
            directory_lifetimes.extend(path, ttl, 0o666 & ~self._umask)

    def _may_take_over(self, key: str, lapsed_holder: str, age: float, seconds: float) -> bool:
        """Elect one of all who find a lease lapsed. If it dies, a later round elects again."""
        turn = digest(key, lapsed_holder, str(int(age // (4 * seconds))))
        folder = os.path.dirname(self._path(key))
        return self._publish_if_new(
            os.path.join(folder, directory_trim.TEMPORARY_PREFIX + turn), b""
        )

    def _replace(self, path: str, value: bytes) -> None:
        self._make_folder(os.path.dirname(path))
        if os.path.isdir(path):
            directory_trim.remove(path)
        self._publish(path, value)

    def _publish_if_new(self, path: str, value: bytes) -> bool:
        try:
            self._publish(path, value, _link_or_create)
        except FileExistsError:
            return False
        return True

    def _path(self, key: str) -> str:
        name = _file_name(key)
        return os.path.join(self._root, f"{zlib.crc32(name.encode()) & 0xFF:02x}", name)

    def _make_folder(self, path: str) -> None:
        if os.path.isdir(path):
            return
        if path == self._root:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        else:
            self._make_folder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            inherited = os.stat(path).st_mode & stat.S_ISGID
            os.chmod(path, 0o777 & ~self._umask | inherited)

    def _publish(
        self, path: str, value: bytes, move: Callable[[str, str], None] | None = None
    ) -> None:
        name = directory_trim.TEMPORARY_PREFIX + uuid.uuid4().hex
        temporary = os.path.join(os.path.dirname(path), name)
        try:
            with open(
                os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
            ) as file:
                file.write(value)
            os.chmod(temporary, 0o666 & ~self._umask)
            # The file system's own clock is too coarse to order a set's members.
            now = time.time_ns()
            os.utime(temporary, ns=(now, now))
            (move or os.replace)(temporary, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    @contextlib.contextmanager
    def _explained(self, *, writing: bool) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                remedy = "Free some space, or lower CACHEKIT_MAX_DIRECTORY_SIZE"
            elif writing:
                remedy = "Make it a writable folder, or set CACHEKIT_MODE=read-only"
            else:
                remedy = "Check the folder's permissions; to share it, write with ?umask=022"
            raise StoreError(error.strerror or str(error), remedy, writes_only=writing) from None


def _file_name(key: str) -> str:
    if not STORABLE.fullmatch(key):
        raise ValueError(f"{key!r} is not a cachekit key")
    return key.replace(":", "+")  # Not every file system or archive takes a colon.


def _link_or_create(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except FileExistsError:
        raise
    except OSError:  # Some file systems, such as a mounted bucket, have no hard links.
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        os.replace(temporary, path)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tuple[int, os.stat_result] | None]:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A FIFO must not stall us.
    except _NO_SUCH_VALUE:
        yield None
        return
    try:
        yield descriptor, os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _start_of(descriptor: int, status: os.stat_result, length: int) -> bytes:
    return os.read(descriptor, length) if stat.S_ISREG(status.st_mode) else b""


def _read(path: str, limit: int, progress: Callable[[], None]) -> bytes | None:
    with _opened(path) as file:
        if file is None:
            return None
        if file[1].st_size > limit:
            return _start_of(*file, min(_READ_CHUNK_BYTES, limit + 1))
        chunks = []
        while chunk := _start_of(*file, _READ_CHUNK_BYTES):
            chunks.append(chunk)
            progress()
        return b"".join(chunks)


def _peek(path: str, length: int) -> tuple[bytes, int] | None:
    with _opened(path) as file:
        return file and (_start_of(*file, length), file[1].st_size)


def _read_lease(path: str) -> tuple[str | None, float]:
    """Its holder, and its age in seconds."""
    with _opened(path) as file:
        if file is None:
            return None, 0.0
        return _start_of(*file, 256).decode("ascii", "replace"), time.time() - file[1].st_mtime


def _mark_used(path: str) -> bool:
    try:
        os.utime(path)
    except _NO_SUCH_VALUE:
        return False
    except PermissionError:  # In a shared folder, it may be another user's file.
        return os.path.exists(path)
    return True


def _newest_first(folder: str) -> list[tuple[str, float]]:
    try:
        names = [name for name in os.listdir(folder) if not name.startswith(".")]
    except _NO_SUCH_VALUE:
        return []
    used = {}
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            used[name] = os.lstat(os.path.join(folder, name)).st_mtime_ns
    return [(name, used[name] / 1e9) for name in sorted(used, key=used.__getitem__, reverse=True)]
