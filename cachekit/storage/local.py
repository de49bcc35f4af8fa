"""The directory store in front of the configured one.

It lives inside Inductor's cache folder, so it is writable wherever torch can compile, and
whatever empties that folder empties it too.
"""

import contextlib
import getpass
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.format.hints import MAX_MEMBERS
from cachekit.format.key import Key
from cachekit.storage import revocation
from cachekit.util.messages import error_text, warn_once


def local_folder() -> str:
    """Return the folder as it is now, since `fresh_cache()` and others move it while we run."""
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if inductor is None:  # Only Triton has run so far. This is where Inductor will go.
        user = re.sub(r"[^\w.@-]", "_", getpass.getuser())
        inductor = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    return os.path.join(os.path.abspath(inductor), "cachekit")


class LocalCopies:
    """It only ever saves time, so a fault here is one warning and an empty answer.

    A copy that has been revoked counts as absent.
    """

    def __init__(
        self,
        path: str,
        open_store: Callable[[str], Store],
        settings: Settings,
        revocations: revocation.Revocations,
    ) -> None:
        self.path, self._revocations, self._generation = path, revocations, revocations.generation
        self._store = open_store(Path(path).as_uri())  # Nobody has typed it, so it may hold a `$`.
        self._settings = settings

    def get(self, keys: Sequence[Key]) -> list[bytes | None]:
        with self._suppress_errors():
            return self._unless_revoked(keys, self._read([str(key) for key in keys]))
        return [None] * len(keys)

    def peek(self, keys: Sequence[Key], length: int) -> list[bytes | None]:
        with self._suppress_errors():
            starts = self._store.peek(list(map(str, keys)), length)
            return self._unless_revoked(keys, [start and start[0] for start in starts])
        return [None] * len(keys)

    def lacking(self, keys: Sequence[Key]) -> list[Key]:
        return [key for key, start in zip(keys, self.peek(keys, 1), strict=True) if start is None]

    def variants(self, key: Key) -> list[str]:
        with self._suppress_errors():
            return list(self._store.members([key.index], MAX_MEMBERS)[0])
        return []

    def put(self, key: Key, blob: bytes, *, built_here: bool) -> None:
        ttl = self._settings.ttl
        with self._suppress_errors():
            self._store.delete([key.hint("seen"), key.hint("built")])
            self._store.put(str(key), blob, ttl)
            sets = {key.hint("built"): ["here"]} if built_here else {}
            sets |= {key.index: [key.variant]} if key.variant else {}
            self._store.add_members(sets, MAX_MEMBERS, ttl)
            self._note_marks(key)

    def note_unstored(self, key: Key) -> None:
        """Record that the compiler has just made its own copy anew, and that we have none."""
        if self._revocations.are_known and self._generation(key):
            self.delete(key)
            with self._suppress_errors():
                self._note_marks(key)

    def admits_compilers_copy(self, key: Key) -> bool:
        """The age of that copy is not known, so once there is a mark, ours serves in its place."""
        if not (generation := self._generation(key)):
            return True
        with self._suppress_errors():
            return self._has_seen(key, generation) and self._store.peek([str(key)], 1) == [None]
        return False

    def remember(self, found: revocation.Marks) -> revocation.Marks:
        """Add these marks to those that this disk has met, and return all of them."""
        name = revocation.name_of_marks(self._settings.namespace)
        with self._suppress_errors():
            found = revocation.merged(kept := self._store.counts(name), found)
            if found != kept:
                self._store.put(name, json.dumps(found).encode(), None)
        return found

    def delete(self, key: Key) -> None:
        with self._suppress_errors():
            self._store.delete([key.hint("seen"), key.hint("built"), str(key)])

    def touch(self, key: Key) -> bool:
        """Record a use, and tell whether this machine built the entry."""
        names = [key.hint("built"), str(key), *([key.index] if key.variant else [])]
        with self._suppress_errors():
            return self._store.touch(names, self._settings.ttl)[0]
        return False

    def built_here(self, key: Key, marks: revocation.Marks) -> bytes | None:
        with self._suppress_errors():
            (is_marked,) = self._store.touch([key.hint("built")], self._settings.ttl)
            if is_marked and self._has_seen(key, revocation.generation(self.remember(marks), key)):
                return self._read([str(key)])[0]
        return None

    def _note_marks(self, key: Key) -> None:
        # A copy counts as newer than the marks of revocation only if those were read before it was
        # made.
        if self._revocations.are_known and (generation := self._generation(key)):
            self._store.add_members({key.hint("seen"): [generation]}, 1, self._settings.ttl)

    def _has_seen(self, key: Key, generation: str) -> bool:
        return not generation or generation in self._store.members([key.hint("seen")], 1)[0]

    def _unless_revoked(self, keys: Sequence[Key], found: list[bytes | None]) -> list[bytes | None]:
        return [
            value if value is not None and self._has_seen(key, self._generation(key)) else None
            for key, value in zip(keys, found, strict=True)
        ]

    def _read(self, names: list[str]) -> list[bytes | None]:
        return self._store.get(names, self._settings.max_entry_size, lambda: None)

    @contextlib.contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            pass  # Running out of memory is no fault of the folder, and the lookup reports it.
        except Exception as error:  # noqa: BLE001 - the job can do without this folder
            warn_once(
                "local",
                f"cannot keep local copies in {self.path} ({error_text(error)}). Set "
                "TORCHINDUCTOR_CACHE_DIR to a local folder that is writable and has room.",
            )
