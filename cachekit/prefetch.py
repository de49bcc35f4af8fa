"""Entries that were fetched before anybody asked for them. They are checked when they are used."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from cachekit import hints
from cachekit.key import Key
from cachekit.needs import NeedList
from cachekit.remote import Progress
from cachekit.store import Store

if TYPE_CHECKING:
    from cachekit.cache import Cache
    from cachekit.local import Local

_BATCH = 512
_UNCLAIMED_SECONDS = 600.0
_POLL_SECONDS = 0.05


class _Fetch(threading.Thread):
    """Has no deadline of its own: a busy compiler can starve it, and that is not the store's fault.

    The deadline applies while a lookup waits for it.
    """

    def __init__(
        self, prefetch: Prefetch, store: Store, local: Local, needs: NeedList, after: list[_Fetch]
    ) -> None:
        super().__init__(name="cachekit-prefetch", daemon=True)
        self._prefetch, self._store, self._local = prefetch, store, local
        self._after = after
        self.needs = needs
        self.members: list[str] | None = None
        self._steps = 0

    def run(self) -> None:
        for earlier in self._after:  # It may bring the same entries.
            earlier.join()
        with contextlib.suppress(Exception):  # The first lookup meets the same fault, and says so.
            if self._after and self._after[-1].members is None:
                return
            self.members = list(self._store.members([self.needs.name], hints.MAX_NEEDS)[0])
            keys = self._prefetch.lacking(self.members, self._local)
            for start in range(0, len(keys), _BATCH):
                self._step()
                self._prefetch.fetch(self._store, self._step, keys[start : start + _BATCH])

    def finish(self, progress: Progress) -> None:
        seen = self._steps
        while self.is_alive():
            self.join(_POLL_SECONDS)
            if seen != self._steps:
                seen = self._steps
                progress()

    def _step(self) -> None:
        self._steps += 1


class Prefetch:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._held: dict[Key, bytes] = {}
        self._expires = 0.0
        self._running: list[_Fetch] = []

    def start_program(self, naming: str, identity: str) -> None:
        """Fetch, on a thread, what the last program of this identity went on to use."""
        needs = self._cache.needs.begin_program(naming, identity)
        if store := self._cache.remote.for_background():
            fetch = _Fetch(self, store, self._cache.local(), needs, list(self._running))
            fetch.start()
            self._running.append(fetch)

    def settle(self) -> None:
        """Wait for what is on its way. Raises `StoreError` as a read would."""
        running, self._running = self._running, []

        def finish(_: Store, progress: Progress) -> list[bytes]:
            for fetch in running:
                fetch.finish(progress)
            return list(self._held.values())[:1]

        if any(fetch.is_alive() for fetch in running):
            self._cache.remote.read(finish, repeatable=False)
        for fetch in running:
            if fetch.members is not None:
                self._cache.needs.was_read(fetch.needs, fetch.members)
        if self._held and time.monotonic() > self._expires:
            self._held.clear()

    def lacking(self, members: Iterable[str], local: Local) -> list[Key]:
        """Of the entries that a list of needs names, those that are not here yet."""
        namespace = self._cache.settings.namespace
        keys = (hints.needed_key(namespace, member) for member in members)
        return local.lacking([key for key in keys if key and key not in self._held])

    def fetch(
        self, store: Store, progress: Progress, ahead: Sequence[Key], now: Sequence[Key] = ()
    ) -> list[bytes | None]:
        """One read, which returns the entries `now`, and holds those that are wanted later."""
        limit = self._cache.settings.max_entry_size
        if sum(map(len, list(self._held.values()))) > limit:
            ahead = ()
        blobs = store.get([str(key) for key in (*now, *ahead)], limit, progress)
        for key, blob in zip(ahead, blobs[len(now) :], strict=True):
            if blob:
                self._expires = time.monotonic() + _UNCLAIMED_SECONDS
                self._held[key] = blob
        return blobs[: len(now)]

    def variants(self, key: Key) -> list[Key]:
        return [one for one in list(self._held) if one.digest == key.digest and one.variant]

    def get(self, keys: Sequence[Key]) -> list[bytes | None]:
        return [self._held.get(key) for key in keys]

    def drop(self, key: Key) -> None:
        self._held.pop(key, None)
