"""A store in a folder: one file per value, published by rename, so that no lock is needed.

A set is a folder of empty files. A file's modification time is its last use.
"""

import contextlib
import errno
import os
import re
import shutil
import stat
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from urllib.parse import unquote

from cachekit import SettingsError, StoreError, values
from cachekit.key import STORABLE
from cachekit.messages import warn_once
from cachekit_plugins.stores import directory_trim

_PRIVATE = 0o077
_READ_CHUNK_BYTES = 256 * 1024
_NO_SUCH_VALUE = (FileNotFoundError, NotADirectoryError)
# A server's address with a slip in it must not quietly become a folder of that name.
_MEANT_AS_URL = re.compile(r"[^/~.][^/]*[:@]|.*://|(localhost|[0-9]+(\.[0-9]+){3})$", re.DOTALL)


def parse_url(url: str) -> tuple[str, int] | None:
    """The folder and the umask in a `file://` URL or a plain path; else None."""
    umask = _PRIVATE
    if url[:5].lower() == "file:":
        path, _, query = re.sub(r"^//(localhost(?=/))?", "", url[5:]).partition("?")
        path = unquote(path, errors="surrogateescape")
        if not path.startswith(("/", "~", ".")):
            raise SettingsError("a file URL needs an absolute path, as in file:///var/cache/models")
        for name, _, text in (item.partition("=") for item in query.split("&") if item):
            if name != "umask":
                hint = values.did_you_mean(name, ["umask"])
                warn_once(name, f"the URL option {name[:40]!r} is unknown{hint}. It is ignored.")
            elif re.fullmatch(r"0?0?[0-7]{2}", text):
                umask = int(text, 8)
            else:
                raise SettingsError("the URL option umask must be octal, such as 027 or 002")
    elif not url.startswith("/") and _MEANT_AS_URL.match(url):
        return None
    else:
        path = url
    if "\0" in path:
        raise SettingsError("the path holds a NUL character")
    return os.path.abspath(os.path.expanduser(path)), umask


class DirectoryStore:
    def __init__(self, root: str, umask: int = _PRIVATE, *, max_size: int) -> None:
        self._root = root
        self._umask = umask
        self._trimmer = directory_trim.Trimmer(root, max_size)

    def get(
        self, keys: Sequence[str], limit: int, progress: Callable[[], None]
    ) -> list[bytes | None]:
        with self._explained(writing=False):
            return [_read(self._path(key), limit, progress) for key in keys]

    def put(self, key: str, value: bytes, ttl: int | None) -> None:
        path = self._path(key)
        with self._explained(writing=True):
            self._make_folder(os.path.dirname(path))
            if os.path.isdir(path):
                shutil.rmtree(path, ignore_errors=True)
            self._publish(path, value)
            self._trimmer.after_write(len(value), ttl, self._publish)

    def touch(self, keys: Sequence[str], ttl: int | None) -> list[bool]:
        with self._explained(writing=True):
            return [_mark_used(self._path(key)) for key in keys]

    def delete(self, keys: Sequence[str]) -> None:
        with self._explained(writing=True):
            for key in keys:
                directory_trim.remove(self._path(key))

    def add_member(self, key: str, member: str, limit: int, ttl: int | None) -> None:
        folder = self._path(key)
        with self._explained(writing=True):
            if os.path.isfile(folder):
                directory_trim.remove(folder)
            self._make_folder(folder)
            self._publish(os.path.join(folder, _file_name(member)), b"")
            for name in _newest_first(folder)[limit:]:
                directory_trim.remove(os.path.join(folder, name))

    def members(self, key: str, limit: int) -> list[str]:
        with self._explained(writing=False):
            return [name.replace("+", ":") for name in _newest_first(self._path(key))[:limit]]

    def close(self) -> None:
        """Nothing is held open."""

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

    def _publish(self, path: str, value: bytes) -> None:
        name = directory_trim.TEMPORARY_PREFIX + uuid.uuid4().hex
        temporary = os.path.join(os.path.dirname(path), name)
        try:
            with open(
                os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
            ) as file:
                file.write(value)
            os.chmod(temporary, 0o666 & ~self._umask)
            now = (
                time.time_ns()
            )  # Finer than the file system's clock, which orders a set's members.
            os.utime(temporary, ns=(now, now))
            os.replace(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise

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


def _read(path: str, limit: int, progress: Callable[[], None]) -> bytes | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A FIFO must not stall us.
    except _NO_SUCH_VALUE:
        return None
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return b""
        if status.st_size > limit:
            return os.read(descriptor, min(_READ_CHUNK_BYTES, limit + 1))
        chunks = []
        while chunk := os.read(descriptor, _READ_CHUNK_BYTES):
            chunks.append(chunk)
            progress()
        return b"".join(chunks)
    finally:
        os.close(descriptor)


def _mark_used(path: str) -> bool:
    try:
        os.utime(path)
    except _NO_SUCH_VALUE:
        return False
    except PermissionError:  # Another user's file in a shared folder.
        return os.path.exists(path)
    return True


def _newest_first(folder: str) -> list[str]:
    try:
        names = [name for name in os.listdir(folder) if not name.startswith(".")]
    except _NO_SUCH_VALUE:
        return []
    used = {}
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            used[name] = os.lstat(os.path.join(folder, name)).st_mtime_ns
    return sorted(used, key=used.__getitem__, reverse=True)
