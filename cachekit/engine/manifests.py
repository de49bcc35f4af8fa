"""Records which entries a program or a graph uses, so that the next start can fetch them at once.

A manifest is stored as a set among the hints. A wrong one costs time, and cannot cause a hit.
"""

import threading
from collections.abc import Iterable

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.format import hints
from cachekit.format.key import Key
from cachekit.storage.tiers import Tiers
from cachekit.storage.writer import MetadataWrite

_REMEMBERED_GRAPHS = 2000
# A read-ahead manifest lists what was used after a graph. A new one begins each time that this many
# entries have been used, so only a few are written.
_READ_AHEAD_STRIDE = 64
_READ_AHEAD_MEMBERS = 256


class Manifest:
    """The entries that one program or graph has used here, and those that the store lists."""

    def __init__(self, name: str, *, exact: bool = False) -> None:
        self.name = name
        # A program changes under its name, so its manifest must drop what is no longer used.
        self.exact = exact
        self.used: dict[str, None] = {}
        self.stored: set[str] | None = None  # A manifest is written only after it has been read.

    def missing(self) -> list[str]:
        stored = self.stored
        return [] if stored is None else [name for name in list(self.used) if name not in stored]


class Manifests:
    """The manifests of this process. It writes what they gain to the store."""

    def __init__(self, tiers: Tiers, settings: Settings) -> None:
        self._tiers, self._settings = tiers, settings
        self._programs: list[Manifest] = []
        self._graphs: dict[str, Manifest] = {}
        self._latest: list[Manifest] = []  # These are the latest graph's and those of its owners.
        self._read_aheads: list[Manifest] = []
        self._lock = threading.Lock()
        self._unsent: set[Manifest] = set()

    def begin_program(self, identity: str) -> Manifest:
        """Count every entry that is used from now on as this program's."""
        name = hints.name(self._settings.namespace, "needs", "program", identity)
        self._programs.append(manifest := Manifest(name, exact=True))
        return manifest

    def begin_graph(self, key: Key) -> None:
        """Count every entry that is used until the next graph as this graph's."""
        self._latest = [self.of_graph(key)]

    def begin_read_ahead(self, key: Key, stored: Iterable[str]) -> None:
        """List what is used from now on under this graph, for programs that are not known yet."""
        if not self._read_aheads or len(self._read_aheads[-1].used) >= _READ_AHEAD_STRIDE:
            read_ahead = Manifest(hints.read_ahead(key), exact=True)
            read_ahead.stored = set(stored)
            self._read_aheads = [*self._open_read_aheads(), read_ahead]

    def _open_read_aheads(self) -> list[Manifest]:
        return [
            read_ahead
            for read_ahead in self._read_aheads
            if len(read_ahead.used) < _READ_AHEAD_MEMBERS
        ]

    def of_graph(self, key: Key) -> Manifest:
        with self._lock:
            if key.manifest not in self._graphs and len(self._graphs) >= _REMEMBERED_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            return self._graphs.setdefault(key.manifest, Manifest(key.manifest))

    def was_read(self, manifest: Manifest, members: Iterable[str]) -> None:
        manifest.stored = set(members)
        if manifest.stored:
            self._send(manifest)

    def add(self, key: Key) -> None:
        for manifest in (*self._programs, *self._latest, *self._open_read_aheads()):
            self._extend(manifest, [hints.manifest_member(key)])

    def add_owner(self, owner: Key, parts: Iterable[Key]) -> None:
        """Record that `owner` has been stored, and that loading it will load the graphs `parts`."""
        manifest, of_parts = self.of_graph(owner), [self.of_graph(part) for part in parts]
        manifest.stored = manifest.stored or set()
        members = [member for part in of_parts for member in list(part.used)]
        self._extend(manifest, [hints.manifest_member(owner), *members])
        if manifest not in self._latest and any(part in self._latest for part in of_parts):
            self._latest.append(manifest)  # The tuning results of its first run belong to it too.

    def _extend(self, manifest: Manifest, members: list[str]) -> None:
        room = max(0, hints.MAX_MANIFEST_MEMBERS - len(manifest.used))
        manifest.used.update(dict.fromkeys(members[:room]))
        if manifest.stored is not None and not manifest.stored.issuperset(members):
            self._send(manifest)

    def _send(self, manifest: Manifest) -> None:
        """Queue a write, or join the one that is still in the queue."""
        if self._settings.read_only:
            return
        with self._lock:
            is_queued = bool(self._unsent)
            self._unsent.add(manifest)
        if is_queued:
            return
        batch: list[set[Manifest]] = []

        def close_batch() -> None:
            with self._lock:
                if not batch:
                    batch.append(self._unsent)
                    self._unsent = set()

        def write(store: Store) -> None:
            close_batch()
            self._write(store, batch[0])

        self._tiers.submit(MetadataWrite(write, on_done=close_batch, deferrable=True))

    def _write(self, store: Store, manifests: set[Manifest]) -> None:
        additions, outdated = {}, []
        for manifest in manifests:
            if manifest.stored is not None and (missing := manifest.missing()):
                # An entry that is dropped too early is added again when it is used.
                if manifest.exact and not manifest.stored.issubset(used := list(manifest.used)):
                    outdated.append(manifest.name)
                    manifest.stored, missing = set(), used
                additions[manifest.name] = missing
                manifest.stored.update(missing)
        ttl = self._settings.ttl
        if outdated:
            store.delete(outdated)  # A job's Redis user need not have the right to remove members.
        if additions:
            store.add_members(additions, hints.MAX_MANIFEST_MEMBERS, ttl)
        if unchanged := list({manifest.name for manifest in manifests} - additions.keys()):
            store.touch(unchanged, ttl)
