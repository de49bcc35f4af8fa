"""Entries that were fetched before anybody asked for them. They are checked when they are used."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Sequence

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.engine.manifests import Manifest, Manifests
from cachekit.errors import PartialRead
from cachekit.format import hints
from cachekit.format.entry import is_whole
from cachekit.format.key import Key
from cachekit.storage.local import LocalCopies
from cachekit.storage.remote import Progress
from cachekit.storage.revocation import EarlyRead
from cachekit.storage.tiers import Tiers
from cachekit.util.deadline import StoreThread

_BATCH = 512
_UNCLAIMED_SECONDS = 600.0
# Of several variants most are not needed, so only those up to this size are fetched together.
_SMALL_VARIANT_BYTES = 1 << 20


class _Fetch(StoreThread):
    """Has no deadline of its own: a busy compiler can starve it, and that is not the store's fault.

    The deadline applies while a lookup waits for it.
    """

    def __init__(
        self,
        prefetch: Prefetcher,
        store: Store,
        local: LocalCopies,
        manifest: Manifest,
        listing: EarlyRead,
        after: list[_Fetch],
        on_known: Callable[[], object],
    ) -> None:
        super().__init__(self._fetch)
        self._prefetch, self._store, self._local = prefetch, store, local
        self._listing, self._after, self._on_known = listing, after, on_known
        self.manifest = manifest
        self.members: list[str] | None = None
        self._progress: Progress = lambda: None

    def _fetch(self) -> None:
        for earlier in self._after:  # It may bring the same entries.
            earlier.join()
        with contextlib.suppress(Exception):  # The first lookup meets the same fault, and says so.
            self._listing.join()
            if self._listing.sets is None:
                return
            self.members = list(self._listing.sets[0])
            if self.members:
                self._on_known()
            keys = self._prefetch.lacking(self.members, self._local)
            for start in range(0, len(keys), _BATCH):
                self._step()
                self._prefetch.fetch(self._store, self._step, keys[start : start + _BATCH])

    def finish(self, progress: Progress) -> None:
        self._progress = progress
        self.join()

    def _step(self) -> None:
        self._progress()


class Prefetcher:
    """Fetches the entries that a manifest names, and holds them until a lookup asks."""

    def __init__(self, tiers: Tiers, manifests: Manifests, settings: Settings) -> None:
        self._tiers, self._manifests, self._settings = tiers, manifests, settings
        self._held: dict[Key, bytes] = {}
        self._expiry: threading.Timer | None = None
        self._running: list[_Fetch] = []

    def start_program(self, identity: str, on_known: Callable[[], object] = lambda: None) -> None:
        """Fetch, on a thread, what the last program of this identity went on to use."""
        manifest = self._manifests.begin_program(identity)
        if store := self._tiers.remote.for_background():
            local, listing = (
                self._tiers.local(),
                self._tiers.revocations.read_early(store, [manifest.name]),
            )
            fetch = _Fetch(self, store, local, manifest, listing, list(self._running), on_known)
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

    def lacking(self, members: Iterable[str], local: LocalCopies) -> list[Key]:
        """Return the keys in a manifest that are neither held nor among the local copies."""
        namespace = self._settings.namespace
        keys = (hints.manifest_key(namespace, member) for member in members)
        return local.lacking([key for key in keys if key and key not in self._held])

    def fetch(
        self, store: Store, progress: Progress, ahead: Sequence[Key], now: Sequence[Key] = ()
    ) -> list[bytes | None]:
        """Return the entries `now` from one read, and hold those that are wanted later.

        Each entry gets an equal share of the room that is left, so no size has to be asked for.
        Of a larger one only the start comes, unless it is the only entry of the read.
        """
        cap = self._settings.max_entry_size
        room = cap - sum(map(len, list(self._held.values())))
        limit = max(room // len(ahead) - 1, 0) if ahead else cap
        if len(now) > 1:
            limit = min(limit, _SMALL_VARIANT_BYTES)
        names = [str(key) for key in (*now, *ahead)]
        try:
            blobs = store.get(names, limit, progress)
        except PartialRead as fault:
            if not fault.values.keys() >= set(names[: len(now)]):
                raise
            blobs = list(map(fault.values.get, names))  # The rest is read when it is looked up.
        fetched = zip(ahead, blobs[len(now) :], strict=True)
        if whole := {key: blob for key, blob in fetched if blob and is_whole(blob)}:
            self._held.update(whole)
            self._restart_expiry()
        return blobs[: len(now)]

    def clear(self) -> None:
        """Free what nobody has claimed."""
        self._held.clear()
        if self._expiry:
            self._expiry.cancel()

    def _restart_expiry(self) -> None:
        timer = threading.Timer(_UNCLAIMED_SECONDS, self._held.clear)
        timer.daemon = True
        earlier, self._expiry = self._expiry, timer
        timer.start()
        if earlier:
            earlier.cancel()

    def variants(self, key: Key) -> list[Key]:
        return [held for held in list(self._held) if held.digest == key.digest and held.variant]

    def get(self, keys: Sequence[Key]) -> list[bytes | None]:
        return [self._held.get(key) for key in keys]

    def drop(self, key: Key) -> None:
        self._held.pop(key, None)
