"""The directory store in front of the configured one.

It lives inside Inductor's cache folder, so it is writable wherever torch can compile, and
whatever empties that folder empties it too.
"""

import contextlib
import getpass
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.format.hints import MAX_MEMBERS
from cachekit.format.key import Key
from cachekit.util.messages import describe, warn_once


def local_folder() -> str:
    """Return the folder as it is now, since `fresh_cache()` and others move it while we run."""
    inductor = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if inductor is None:  # Only Triton has run so far. This is where Inductor will go.
        user = re.sub(r"[^\w.@-]", "_", getpass.getuser())
        inductor = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    return os.path.join(os.path.abspath(inductor), "cachekit")


class LocalCopies:
    """It only ever saves time, so a fault here is one warning and an empty answer."""

    def __init__(self, path: str, open_store: Callable[[str], Store], settings: Settings) -> None:
        self.path = path
        self._store = open_store(Path(path).as_uri())  # Nobody has typed it, so it may hold a `$`.
        self._settings = settings

    def get(self, keys: Sequence[Key]) -> list[bytes | None]:
        with self._suppress_errors():
            return self._read([str(key) for key in keys])
        return [None] * len(keys)

    def peek(self, keys: Sequence[Key], length: int) -> list[bytes | None]:
        with self._suppress_errors():
            return [start and start[0] for start in self._store.peek(list(map(str, keys)), length)]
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
            self._store.delete([key.hint("built")])
            self._store.put(str(key), blob, ttl)
            sets = {key.hint("built"): ["here"]} if built_here else {}
            sets |= {key.index: [key.variant]} if key.variant else {}
            self._store.add_members(sets, MAX_MEMBERS, ttl)

    def delete(self, key: Key) -> None:
        with self._suppress_errors():
            self._store.delete([key.hint("built"), str(key)])

    def touch(self, key: Key) -> bool:
        """Record a use, and tell whether this machine built the entry."""
        names = [key.hint("built"), str(key), *([key.index] if key.variant else [])]
        with self._suppress_errors():
            return self._store.touch(names, self._settings.ttl)[0]
        return False

    def built_here(self, key: Key) -> bytes | None:
        with self._suppress_errors():
            (is_marked,) = self._store.touch([key.hint("built")], self._settings.ttl)
            return self._read([str(key)])[0] if is_marked else None
        return None

    def _read(self, names: list[str]) -> list[bytes | None]:
        return self._store.get(names, self._settings.max_entry_size, lambda: None)

    @contextlib.contextmanager
    def _suppress_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the job can do without this folder
            warn_once(
                "local",
                f"cannot keep local copies in {self.path} ({describe(error)}). Set "
                "TORCHINDUCTOR_CACHE_DIR to a local folder that is writable and has room.",
            )
