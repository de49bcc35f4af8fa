"""Seals what a layer built, and keeps the entries that were used alive in both tiers."""

import functools
import json
from collections.abc import Callable, Mapping
from typing import Any

from cachekit.api.cache import Snapshot
from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.engine.manifests import Manifests
from cachekit.format import entry
from cachekit.format.entry import Files
from cachekit.format.header import make_header
from cachekit.format.key import Key
from cachekit.reporting.explanation import INPUTS_FILE
from cachekit.reporting.reporter import Reporter
from cachekit.reporting.wall_time import WallTime
from cachekit.storage import revocation
from cachekit.storage.local import LocalCopies
from cachekit.storage.tiers import Tiers
from cachekit.storage.writer import MetadataWrite, Refresh, Upload
from cachekit.util.reasons import Skip

# Withdrawing an entry takes several requests, so it gets as much time as a write of this size.
_WITHDRAWAL_BYTES = 1 << 20


class Saver:
    """All that changes an entry in the tiers. `should_store` may veto one by its header."""

    def __init__(
        self,
        tiers: Tiers,
        manifests: Manifests,
        reporter: Reporter,
        settings: Settings,
        should_store: Callable[[Mapping[str, Any]], bool],
    ) -> None:
        self._tiers, self._manifests, self._reporter = tiers, manifests, reporter
        self._settings, self._should_store = settings, should_store
        self._wall_time = WallTime()

    def save(self, key: Key, snapshot: Callable[[], Files | Snapshot], seconds: float) -> None:
        self._reporter.run.note_cost(key, seconds)
        try:
            taken = snapshot()
            taken = taken if isinstance(taken, Snapshot) else Snapshot(taken)
            blob = self._encode(key, taken, self._wall_time.share_of(seconds))
        except Exception as error:  # noqa: BLE001 - it costs this entry, never the job
            self._tiers.local().note_unstored(key)
            self._reporter.not_saved(key, error)
            return
        if blob is None:
            self._tiers.local().note_unstored(key)
            self._reporter.skip(key, Skip.VETOED)
            return
        self._tiers.local().put(key, blob, built_here=True)
        if self._settings.read_only:
            self._reporter.skip(key, Skip.READ_ONLY)
        else:
            self._tiers.submit(Upload(key, blob))
            self._manifests.add(key)
        if taken.parts:
            self._manifests.add_owner(key, taken.parts)

    def touch(self, key: Key) -> bool:
        """Record that a local copy was used, and return whether this machine built it.

        If it did, and the store lacks the entry, the entry is uploaded.
        """
        local = self._tiers.local()
        built_here = local.touch(key)
        if not self._settings.read_only:
            own_copy = functools.partial(self._own_copy, local, key) if built_here else None
            self._tiers.submit(Refresh(key, own_copy))
            if built_here:
                self._manifests.add(key)
        return built_here

    def touch_compilers_copy(self, key: Key) -> bool:
        """Like `touch`, but return whether the compiler's own copy may be used."""
        self.touch(key)
        return self._tiers.local().admits_compilers_copy(key)

    def keep_fetched(self, key: Key, blob: bytes) -> None:
        self._tiers.local().put(key, blob, built_here=False)
        if not self._settings.read_only:
            self._tiers.submit(Refresh(key))

    def withdraw(self, key: Key) -> None:
        def write(store: Store) -> None:
            with revocation.revoking(store, key.namespace, [key]):
                store.delete([str(key)])

        self._tiers.local().delete(key)
        if not self._settings.read_only:
            self._tiers.submit(MetadataWrite(write, _WITHDRAWAL_BYTES, frees_space=True))
            self._tiers.drain()  # In strict mode the job is about to fail.

    def _encode(self, key: Key, snapshot: Snapshot, seconds: float) -> bytes | None:
        settings = self._settings
        header = make_header(
            str(key),
            key.kind,
            key.name,
            compile_seconds=seconds,
            family=key.family,
            guards=key.guards,
            facts=key.facts,
            labels=settings.labels,
            stripped=snapshot.stripped,
        )
        if not self._should_store(header):
            return None
        inputs = {INPUTS_FILE: json.dumps(snapshot.inputs).encode()} if snapshot.inputs else {}
        return entry.encode(
            header, {**snapshot.files, **inputs}, settings.secret, settings.max_entry_size
        )

    def _own_copy(self, local: LocalCopies, key: Key, marks: revocation.Marks) -> bytes | None:
        try:
            blob = local.built_here(key, marks)
            is_allowed = blob and self._should_store(self._tiers.decode(key, blob).header)
        except Exception:  # noqa: BLE001 - it is damaged or vetoed, and the writer must go on
            return None
        return blob if is_allowed else None
