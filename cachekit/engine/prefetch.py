"""Entries that were fetched before anybody asked for them. They are checked when they are used."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterable, Sequence

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.engine.manifests import Manifest, Manifests
from cachekit.format import hints
from cachekit.format.key import Key
from cachekit.storage.local import LocalCopies
from cachekit.storage.remote import Progress
from cachekit.storage.tiers import Tiers

_BATCH = 512
_UNCLAIMED_SECONDS = 600.0
_POLL_SECONDS = 0.05


class _Fetch(threading.Thread):
    """Has no deadline of its own: a busy compiler can starve it, and that is not the store's fault.

    The deadline applies while a lookup waits for it.
    """

    def __init__(
        self,
        prefetch: Prefetcher,
        store: Store,
        local: LocalCopies,
        manifest: Manifest,
        after: list[_Fetch],
    ) -> None:
        super().__init__(name="cachekit-prefetch", daemon=True)
        self._prefetch, self._store, self._local = prefetch, store, local
        self._after = after
        self.manifest = manifest
        self.members: list[str] | None = None
        self._steps = 0

    def run(self) -> None:
        for earlier in self._after:  # It may bring the same entries.
            earlier.join()
        with contextlib.suppress(Exception):  # The first lookup meets the same fault, and says so.
            if self._after and self._after[-1].members is None:
                return
            self.members = list(
                self._store.members([self.manifest.name], hints.MAX_MANIFEST_MEMBERS)[0]
            )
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


class Prefetcher:
    """Fetches the entries that a manifest names, and holds them until a lookup asks."""

    def __init__(self, tiers: Tiers, manifests: Manifests, settings: Settings) -> None:
        self._tiers, self._manifests, self._settings = tiers, manifests, settings
        self._held: dict[Key, bytes] = {}
        self._expires = 0.0
        self._running: list[_Fetch] = []

    def start_program(self, identity: str) -> None:
        """Fetch, on a thread, what the last program of this identity went on to use."""
        manifest = self._manifests.begin_program(identity)
        if store := self._tiers.remote.for_background():
            fetch = _Fetch(self, store, self._tiers.local(), manifest, list(self._running))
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
            self._tiers.remote.read(finish, repeatable=False)
        for fetch in running:
            if fetch.members is not None:
                self._manifests.was_read(fetch.manifest, fetch.members)
        if self._held and time.monotonic() > self._expires:
            self._held.clear()

    def lacking(self, members: Iterable[str], local: LocalCopies) -> list[Key]:
        """Return the keys in a manifest that are neither held nor among the local copies."""
        namespace = self._settings.namespace
        keys = (hints.manifest_key(namespace, member) for member in members)
        return local.lacking([key for key in keys if key and key not in self._held])

    def fetch(
        self, store: Store, progress: Progress, ahead: Sequence[Key], now: Sequence[Key] = ()
    ) -> list[bytes | None]:
        """One read, which returns the entries `now`, and holds those that are wanted later."""
        limit = self._settings.max_entry_size
        if sum(map(len, list(self._held.values()))) > limit:
            ahead = ()
        blobs = store.get([str(key) for key in (*now, *ahead)], limit, progress)
        for key, blob in zip(ahead, blobs[len(now) :], strict=True):
            if blob:
                self._expires = time.monotonic() + _UNCLAIMED_SECONDS
                self._held[key] = blob
        return blobs[: len(now)]

    def variants(self, key: Key) -> list[Key]:
        return [held for held in list(self._held) if held.digest == key.digest and held.variant]

    def get(self, keys: Sequence[Key]) -> list[bytes | None]:
        return [self._held.get(key) for key in keys]

    def drop(self, key: Key) -> None:
        self._held.pop(key, None)
