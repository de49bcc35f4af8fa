"""The file operations of a directory store, in forms that also hold on NFS and FUSE mounts."""

import contextlib
import errno
import functools
import io
import os
import shutil
import stat
import time
import uuid
import zlib
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from cachekit.provisional import STORABLE

P = ParamSpec("P")
T = TypeVar("T")

TEMPORARY_PREFIX = ".cachekit-tmp-"
NO_SUCH_FILE = (FileNotFoundError, NotADirectoryError)
_READ_CHUNK_BYTES = 256 * 1024
_STALE_ATTEMPTS = 4
_LOCK_SECONDS = 0.5


def retry_if_stale(function: Callable[P, T]) -> Callable[P, T]:
    """On NFS, a file that another machine has replaced is stale, and has to be opened again."""

    @functools.wraps(function)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(_STALE_ATTEMPTS - 1):
            try:
                return function(*args, **kwargs)
            except OSError as error:
                if error.errno != errno.ESTALE:
                    raise
        return function(*args, **kwargs)

    return retrying


def file_name(key: str) -> str:
    if not STORABLE.fullmatch(key):
        raise ValueError(f"{key!r} is not a cachekit key")
    return key.replace(":", "+")  # Not every file system or archive takes a colon.


def key_of(name: str) -> str:
    return name.replace("+", ":")


def remove(path: str) -> None:
    with contextlib.suppress(*NO_SUCH_FILE):
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)
        else:
            os.unlink(path)


class Folder:
    """The root of a store. It has one file for each key, in 256 subfolders."""

    def __init__(self, root: str, umask: int) -> None:
        self.root = root
        self._umask = umask

    def path_of(self, key: str) -> str:
        name = file_name(key)
        return os.path.join(self.root, f"{zlib.crc32(name.encode()) & 0xFF:02x}", name)

    def is_writable_by_all(self, subfolders: Callable[[str], list[str]]) -> bool:
        """Whether it is, or what this process creates in it will be."""
        with contextlib.suppress(*NO_SUCH_FILE):
            mode = os.stat(self.root).st_mode
            names = subfolders(self.root) if mode & stat.S_IXOTH else []
            modes = [mode, *(os.stat(os.path.join(self.root, name)).st_mode for name in names)]
            if any(found & stat.S_IWOTH for found in modes):
                return True
        return not self._umask & stat.S_IWOTH

    @retry_if_stale
    def read(
        self, path: str, limit: int, progress: Callable[[], None] | None = None
    ) -> tuple[bytes, os.stat_result] | None:
        """Return up to `limit` bytes of a file, and its status. Anything but a file is empty."""
        descriptor = self._open(path)
        if descriptor is None:
            return None
        try:
            status, data = os.fstat(descriptor), io.BytesIO()
            if progress and status.st_size >= limit:  # Its start is enough to refuse it.
                limit = min(limit, _READ_CHUNK_BYTES)
            while stat.S_ISREG(status.st_mode) and (left := limit - data.tell()):
                if not data.write(os.read(descriptor, min(left, _READ_CHUNK_BYTES))):
                    break
                if progress:
                    progress()
            return data.getvalue(), status
        finally:
            os.close(descriptor)

    @retry_if_stale
    def replace(self, path: str, value: bytes) -> None:
        """Publish a whole file by renaming it, so that no reader sees a part."""
        self._make_folder(os.path.dirname(path))
        if os.path.isdir(path):
            remove(path)
        self._publish(path, value, os.replace)

    @retry_if_stale
    def create(self, path: str, value: bytes) -> bool:
        """Publish a whole file unless it exists, and return whether it was created."""
        self._make_folder(os.path.dirname(path))
        try:
            self._publish(path, value, _link_or_create)
        except FileExistsError:
            return False
        return True

    def modify(self, path: str, limit: int, change: Callable[[bytes | None], bytes | None]) -> None:
        """Replace a file by `change` of its content, under a lock. None stands for no file."""

        def content() -> bytes | None:
            found = self.read(path, limit)
            return found and found[0]

        if change(before := content()) == before:
            return
        lock = os.path.join(
            os.path.dirname(path),
            f"{TEMPORARY_PREFIX}lock-{zlib.crc32(os.fsencode(os.path.basename(path)))}",
        )
        self._lock(lock)
        try:
            after = change(content())
            remove(path) if after is None else self.replace(path, after)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(lock)

    def _lock(self, path: str) -> None:
        """Wait for the lock, and take it over from a holder that seems to have died."""
        self._make_folder(os.path.dirname(path))
        for _ in range(int(_LOCK_SECONDS / 0.002)):
            try:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            except FileExistsError:
                time.sleep(0.002)
            else:
                return

    def _open(self, path: str) -> int | None:
        for is_second_look in (False, True):
            if is_second_look and not self._revalidate(path):
                break
            with contextlib.suppress(*NO_SUCH_FILE):
                return os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A FIFO must not stall us.
        return None

    def _revalidate(self, path: str) -> bool:
        """Make a network file system forget that `path` was missing, which it caches for a minute.

        Return False if its folder is missing too.
        """
        folder = os.path.dirname(path)
        if not os.path.isdir(folder) and not (path != self.root and self._revalidate(folder)):
            return False
        # NFS checks a folder for changes when it is opened. Reading it would cost more, the more
        # entries there are.
        with contextlib.suppress(OSError):
            os.scandir(folder).close()
        # FUSE looks up a name again when it is to be created. A link to a folder never is.
        with contextlib.suppress(OSError):
            os.link(os.sep, path)
        return True

    def _make_folder(self, path: str) -> None:
        if os.path.isdir(path):
            return
        if path == self.root:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        else:
            self._make_folder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o777 & ~self._umask)
            with contextlib.suppress(OSError):  # Many mounts refuse it, and set modes themselves.
                os.chmod(path, 0o777 & ~self._umask | os.stat(path).st_mode & stat.S_ISGID)

    def _publish(self, path: str, value: bytes, move: Callable[[str, str], None]) -> None:
        temporary = os.path.join(os.path.dirname(path), TEMPORARY_PREFIX + uuid.uuid4().hex)
        mode = 0o666 & ~self._umask
        try:
            with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                file.write(value)
            with contextlib.suppress(OSError):  # The process's own umask may have narrowed it.
                os.chmod(temporary, mode)
            with contextlib.suppress(OSError):  # The file system's clock is too coarse for LRU.
                os.utime(temporary, ns=(now := time.time_ns(), now))
            move(temporary, path)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)


def _link_or_create(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except FileExistsError:
        raise
    except OSError:  # Some file systems, such as a mounted bucket, have no hard links.
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        os.replace(temporary, path)
