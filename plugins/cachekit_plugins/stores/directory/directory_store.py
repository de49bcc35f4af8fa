"""A store in a folder. Each value is a file whose modification time is its last use.

The hints about an entry share one sidecar file with its lifetime, and any other set is a JSON file.
A set that is stored as a folder of empty files, as in older stores, is read too.
"""

import contextlib
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence

from cachekit import Store, StoreError
from cachekit.provisional import DEFAULT_TTL, STORABLE, ValueTooLarge, hint_purpose
from cachekit_plugins.stores import hint_documents
from cachekit_plugins.stores.directory import directory_leases, directory_trim
from cachekit_plugins.stores.directory import directory_sidecars as sidecars
from cachekit_plugins.stores.directory.directory_files import (
    NO_SUCH_FILE,
    Folder,
    file_name,
    key_of,
    remove,
    retry_if_stale,
)
from cachekit_plugins.stores.directory.directory_url import PRIVATE
from cachekit_plugins.stores.hint_documents import Document, Members

# A fleet that starts together then writes each of these hints once, and not once for each machine.
_FRESH_SECONDS = 60.0


class DirectoryStore(Store):
    """The store for a path or a `file://` URL."""

    latency_seconds = 0.25  # A lease takes about six steps, and on a network each is a round trip.

    def __init__(
        self, root: str, umask: int = PRIVATE, *, max_size: int, ttl: int | None = DEFAULT_TTL
    ) -> None:
        """`ttl` is this process's setting. It bears only on items with no recorded lifetime."""
        self._folder = Folder(root, umask)
        self._sidecars = sidecars.Sidecars(self._folder)
        trimmer = functools.partial(
            directory_trim.Trimmer, self._folder, max_size=max_size, ttl=ttl
        )
        self._trimmer_of = functools.cache(trimmer)

    def get(
        self, keys: Sequence[str], limit: int, progress: Callable[[], None]
    ) -> list[bytes | None]:
        with _explained(writing=False):
            found = (self._folder.read(self._folder.path_of(k), limit + 1, progress) for k in keys)
            return [file and file[0] for file in found]

    def put(self, key: str, value: bytes, ttl: int | None) -> None:
        path = self._folder.path_of(key)
        trimmer = self._trimmer_of(directory_trim.namespace_of(key))
        with _explained(writing=True):
            if hint_purpose(key) is None and not trimmer.has_room_for(len(value)):
                cause = f"a value of {len(value)} bytes would push out most of what it holds"
                raise ValueTooLarge(cause, "To store it, raise CACHEKIT_MAX_DIRECTORY_SIZE")
            # The lifetime comes first, or the new file could pass for one without any.
            self._extend_life(key, ttl, exists=os.path.lexists(path))
            self._folder.replace(path, value)
        # `doctor` writes hints, and must not apply its own size cap to the store of a job.
        if hint_purpose(key) is None:
            with contextlib.suppress(OSError):  # The entry is stored, and the next write trims.
                trimmer.after_write(len(value), ttl)

    def touch(self, keys: Sequence[str], ttl: int | None) -> list[bool]:
        with _explained(writing=True):
            return [self._touch(key, ttl) for key in keys]

    def delete(self, keys: Sequence[str]) -> None:
        def forget(key: str, document: Document) -> None:
            document.pop(key, None)
            sidecars.forget_life(document, key)

        with _explained(writing=True):
            for key in keys:
                remove(self._folder.path_of(key))
                edit = functools.partial(forget, key)
                self._update(key, edit) if _is_packed(key) else self._sidecars.update(key, edit)
            for namespace in {directory_trim.namespace_of(k) for k in keys if not hint_purpose(k)}:
                self._trimmer_of(namespace).after_delete()

    def scan(self, prefix: str) -> Iterator[str]:
        root = self._folder.root
        with _explained(writing=False):
            for shard in directory_trim.shards(root):
                for name in directory_trim.names_in(root, shard):
                    keys = self._keys_in(name)
                    yield from (k for k in keys if k.startswith(prefix) and STORABLE.fullmatch(k))

    def restricts_writers(self) -> bool:
        with _explained(writing=False):
            return not self._folder.is_writable_by_all(directory_trim.shards)

    def peek(self, keys: Sequence[str], length: int) -> list[tuple[bytes, int] | None]:
        with _explained(writing=False):
            found = (self._folder.read(self._folder.path_of(key), length) for key in keys)
            return [file and (file[0], file[1].st_size) for file in found]

    def lifetimes(self, keys: Sequence[str]) -> list[float]:
        with _explained(writing=False):
            return [sidecars.lifetime(self._sidecars.read(key), key, 0) for key in keys]

    def members(self, keys: Sequence[str], limit: int) -> list[dict[str, float]]:
        with _explained(writing=False):
            return [
                hint_documents.newest(self._old_members(key) | self._read(key).get(key, {}), limit)
                for key in keys
            ]

    def add_members(
        self, additions: Mapping[str, Sequence[str]], limit: int, ttl: int | None
    ) -> None:
        def add(key: str, document: Document) -> None:
            document[key] = self._old_members(key) | document.get(key, {})
            fresh = _FRESH_SECONDS if _is_packed(key) else 0
            hint_documents.add(document, key, additions[key], limit, fresh)

        with _explained(writing=True):
            for key in additions:
                self._update(key, functools.partial(add, key))
                self._extend_life(key, ttl, exists=False)

    def remove_members(self, removals: Mapping[str, Sequence[str]]) -> None:
        with _explained(writing=True):
            for key, names in removals.items():
                path = self._folder.path_of(key)
                if os.path.isdir(path):
                    for name in filter(STORABLE.fullmatch, names):
                        remove(os.path.join(path, file_name(name)))
                    with contextlib.suppress(OSError):  # This fails if members are left.
                        os.rmdir(path)
                if _is_packed(key) or not os.path.isdir(path):
                    self._update(
                        key, functools.partial(hint_documents.remove, key=key, names=names)
                    )

    def add_counts(self, key: str, amounts: Mapping[str, float], ttl: int | None) -> None:
        with _explained(writing=True):
            self._update(key, lambda document: hint_documents.add_counts(document, key, amounts))
            self._extend_life(key, ttl, exists=False)

    def lease(self, key: str, holder: str, seconds: float) -> str:
        with _explained(writing=True):
            return directory_leases.acquire(self._folder, key, holder, seconds)

    def release(self, key: str, holder: str) -> None:
        with _explained(writing=True):
            directory_leases.release(self._folder, key, holder)

    def describe(self) -> dict[str, str]:
        facts = {"type": "directory", "eviction": "least recently used"}
        with contextlib.suppress(OSError):
            facts["permissions"] = stat.filemode(os.stat(self._folder.root).st_mode)
        return facts

    def _touch(self, key: str, ttl: int | None) -> bool:
        path = self._folder.path_of(key)
        try:
            os.utime(path)
        except NO_SUCH_FILE:
            return _is_packed(key) and key in self._read(key)
        except OSError:  # The mount refuses it, or this is another user's file.
            if self._folder.read(path, 0) is None:
                return _is_packed(key) and key in self._read(key)
        self._extend_life(key, ttl, exists=True)
        return True

    def _extend_life(self, key: str, ttl: int | None, *, exists: bool) -> None:
        # A hint without a record lives for the default time, which saves a file for each.
        if _is_packed(key) or (hint_purpose(key) and ttl and ttl <= DEFAULT_TTL):
            return
        with contextlib.suppress(PermissionError):  # In a sticky folder, it may be another user's.
            self._sidecars.update(
                key, lambda car: sidecars.extend_life(car, key, ttl, exists=exists)
            )

    def _keys_in(self, name: str) -> list[str]:
        key = sidecars.key_of_file(name)
        if not STORABLE.fullmatch(key):
            return []
        if name.startswith(sidecars.PREFIX):
            return sidecars.sets_in(self._sidecars.read(key))
        return list(self._read(key)) if hint_documents.is_related_document(key) else [key]

    def _read(self, key: str) -> Document:
        """Return the document that holds the set `key`."""
        if sidecars.holds(key):
            return self._sidecars.read(key)
        name = hint_documents.related_document(key) or key
        found = self._folder.read(self._folder.path_of(name), hint_documents.LARGEST_BYTES)
        return hint_documents.parse(name, found and found[0]) or {}

    def _update(self, key: str, edit: Callable[[Document], object]) -> None:
        name = hint_documents.related_document(key) or key

        def change(data: bytes | None) -> bytes | None:
            edit(document := hint_documents.parse(name, data) or {})
            hint_documents.drop_oldest_sets(document)
            return hint_documents.dump(name, document)

        try:
            if sidecars.holds(key):
                self._sidecars.update(key, edit)
            else:
                self._folder.modify(
                    self._folder.path_of(name), hint_documents.LARGEST_BYTES, change
                )
        except PermissionError as error:
            if error.errno != errno.EPERM:  # That is how a sticky folder guards another's file.
                raise

    @retry_if_stale
    def _old_members(self, key: str) -> Members:
        """Read a set in the form that the first release gave it."""
        members = {}
        with contextlib.suppress(*NO_SUCH_FILE), os.scandir(self._folder.path_of(key)) as items:
            for item in items:
                if not item.name.startswith("."):
                    members[key_of(item.name)] = item.stat(follow_symlinks=False).st_mtime
        return members


def _is_packed(key: str) -> bool:
    """Whether this set shares its file with others."""
    return sidecars.holds(key) or hint_documents.related_document(key) is not None


@contextlib.contextmanager
def _explained(*, writing: bool) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            remedy = "Free some space, or lower CACHEKIT_MAX_DIRECTORY_SIZE"
        elif error.errno == errno.ESTALE:
            remedy = "Check that the folder is still exported, and mount it again"
        elif writing:
            remedy = "Make it a writable folder, or set CACHEKIT_MODE=read-only"
        else:
            remedy = "Check the folder's permissions; to share it, write with ?umask=022"
        raise StoreError(error.strerror or str(error), remedy, writes_only=writing) from None
