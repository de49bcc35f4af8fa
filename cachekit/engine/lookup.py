"""One search for an artifact: through the local and the configured store, to a hit or a miss."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar

from cachekit.api.events import Event
from cachekit.api.kind import Kind
from cachekit.engine.leases import LeaseBusy, LeaseManager
from cachekit.engine.manifests import Manifests
from cachekit.engine.prefetch import Prefetcher
from cachekit.engine.saver import Saver
from cachekit.engine.stats_publisher import StatsPublisher
from cachekit.errors import EntryError, StoreError
from cachekit.format.entry import Entry, is_whole, read_header
from cachekit.format.hints import MAX_MEMBERS, read_ahead
from cachekit.format.key import Key, is_variant_suffix
from cachekit.reporting.explanation import MissRecord
from cachekit.reporting.reporter import Reporter
from cachekit.storage.tiers import Tiers
from cachekit.util.messages import error_text
from cachekit.util.reasons import BYPASSES, Miss

Blobs = Iterator[tuple[Key, bytes | None]]
Parts = tuple[Tiers, Manifests, Prefetcher, Saver, Reporter, StatsPublisher, LeaseManager]
_HEADER_BYTES = 32 * 1024
_enclosing: ContextVar[TieredLookup | None] = ContextVar("cachekit_lookup", default=None)


class TieredLookup:
    """Implements `cachekit.Lookup`, as a context manager.

    Lookups nest: a graph's kernels are found while the graph loads. The graph's compile time
    includes theirs, so an outer hit replaces the time saved by the inner ones.
    """

    def __init__(self, kind: Kind, parts: Parts, *, counted: bool = True) -> None:
        self._declared, self._kind, self._counted = kind, kind.name, counted
        self._tiers, self._manifests, self._prefetcher, self._saver = parts[:4]
        self._reporter, self._stats_publisher, self._leases = parts[4:]
        self._pid = os.getpid()
        self._parent: TieredLookup | None = None
        self.key: Key | None = None
        self.entry: Entry | None = None
        self.reason: Miss | None = None
        self.detail = ""
        self.key_inputs: Callable[[], Mapping[str, str]] | None = None
        self._rejected = False
        self._explained_inside = False
        self._is_deferred = False
        self._phase = self._reporter.run.phases.of("loading")
        self._fetched: bytes | None = None  # This is set when the entry came from the remote store.
        self._started = 0.0
        self._saved_inside = 0.0
        self._checking_seconds = 0.0  # This much went into `accept`, and is not the store's time.
        # This is raised when the block ends, since torch swallows errors in the code that calls us.
        self._strict_error: Exception | None = None

    @property
    def is_nested(self) -> bool:
        return self._parent is not None or not self._counted

    def __enter__(self) -> TieredLookup:
        self._parent = _enclosing.get()
        self._reset = _enclosing.set(self)
        self._phase.__enter__()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        _enclosing.reset(self._reset)
        if os.getpid() != self._pid:  # A forked child may unwind through it.
            return
        try:
            if self._counted:
                self._count(error_type)
        finally:
            self._phase.__exit__(None, None, None)

    def defer_miss(self) -> Callable[[], None]:
        self._is_deferred = not (self.entry or self._rejected or self.reason in (None, *BYPASSES))
        return self._report_miss if self._is_deferred else lambda: None

    def _report_miss(self) -> None:
        assert self.reason
        key, name = (str(self.key), self.key.name) if self.key else ("", "")
        self._reporter.emit(Event("miss", self._kind, key, name, self.reason.value, self.detail))
        self._reporter.run.note_start(key, self._started)
        self._record_miss(self.reason)

    def _count(self, error_type: object) -> None:
        saved = self._saved_inside
        self._leases.missed_last[self._kind] = bool(self.reason and not self.entry)
        if self.entry and self.key and error_type is None:
            saved = self._record_use(self.key, self.entry) - (time.monotonic() - self._started)
            self._reporter.emit(
                Event("hit", self._kind, str(self.key), self.key.name, size=self.entry.size)
            )
        elif self.reason:
            saved -= time.monotonic() - self._started if self._started else 0
            if not self._is_deferred:
                self._report_miss()
        if self._parent:
            self._parent._saved_inside += max(saved, 0)
            self._parent._strict_error = self._parent._strict_error or self._strict_error
        else:
            self._reporter.add_seconds_saved(saved)
            self._reporter.run.seconds_spared += saved
            if self.key:
                self._stats_publisher.send_counters()
        if self._strict_error and error_type is None:
            raise self._strict_error

    def find(self, key: Key, *, mutable: bool = False) -> Entry | None:
        def search_remote() -> None:
            if mutable or not self._choose_prefetched(lambda: [key]):
                self._choose(self._from_store([key]), remote=True)

        self._begin(key)
        if mutable or not self._choose(self._from_disk([key]), remote=False):
            self._search_remote(search_remote)
        return self.entry

    def find_or_lease(self, key: Key, search: Callable[[], object]) -> None:
        try:
            self._leases.find_or_acquire(
                self._declared, key, search, lambda: self.reason is not Miss.STORE_UNAVAILABLE
            )
        except LeaseBusy:
            self.reason = None  # The caller will look again, and the miss is counted then.
            raise

    def find_variant(
        self,
        key: Key,
        accept: Callable[[Entry], bool],
        *,
        fallback: Key | None = None,
        may_fit: Callable[[str], bool] | None = None,
    ) -> Entry | None:
        self._find_variant(key, accept, may_fit)
        reason = self.reason
        if self.entry or fallback is None or reason not in (Miss.ABSENT, Miss.GUARD_FAILED):
            return self.entry
        self._find_variant(fallback, accept, may_fit)
        if self.entry is None:
            self.key = key  # The miss, and the compile that follows, belong to the first key.
            if not self.is_nested:
                self._manifests.begin_graph(key)
            if reason and self.reason is Miss.ABSENT:
                self.miss(reason)
        return self.entry

    def _find_variant(
        self, key: Key, accept: Callable[[Entry], bool], may_fit: Callable[[str], bool] | None
    ) -> None:
        local, prefetcher = self._tiers.local(), self._prefetcher

        def variants(suffixes: Iterable[str]) -> list[Key]:
            # The index is unsigned: it can name only variants of the key that we asked for.
            return [key.with_suffix(suffix) for suffix in suffixes if is_variant_suffix(suffix)]

        def search_remote() -> None:
            if self._choose_prefetched(
                lambda: variants(held.variant for held in prefetcher.variants(key)), accept
            ):
                return
            names = [key.index, key.manifest, read_ahead(key)]
            index, manifest, following = self._tiers.remote.read(
                lambda store, _: self._tiers.revocations.read_beside(store, names)
            )
            self._manifests.was_read(self._manifests.of_graph(key), manifest)
            if not self.is_nested:
                self._manifests.begin_read_ahead(key, following)
            if keys := variants(list(index)[:MAX_MEMBERS]):
                listed = prefetcher.lacking(manifest | following, local)
                ahead = [other for other in listed if other not in keys]
                self._choose(self._from_store(keys, ahead, may_fit), accept, remote=True)

        self._begin(key)
        if not self.is_nested:
            self._manifests.begin_graph(key)
        keys = variants(local.variants(key))
        if not self._choose(self._from_disk(keys, may_fit), accept, remote=False):
            self._search_remote(search_remote)

    def miss(self, reason: Miss, detail: str = "") -> None:
        self.entry, self.reason, self.detail = None, reason, detail

    def reject(self, reason: Miss, detail: str | Exception) -> None:
        if isinstance(detail, MemoryError):  # The entry is sound, and must not be called faulty.
            self.miss(Miss.OUT_OF_MEMORY)
            return
        self.miss(reason, detail := detail if isinstance(detail, str) else error_text(detail))
        if not self._rejected:
            self._rejected = True
            self._strict_error = self._reporter.bad_entry(self._kind, self.key, reason, detail)

    def _begin(self, key: Key) -> None:
        self.key, self._started = key, self._started or time.monotonic()
        self.miss(Miss.ABSENT)

    def _from_disk(self, keys: list[Key], may_fit: Callable[[str], bool] | None = None) -> Blobs:
        local = self._tiers.local()
        for key in self._fitting(keys, local.peek, may_fit):
            yield key, local.get([key])[0]

    def _from_store(
        self,
        keys: list[Key],
        ahead: Sequence[Key] = (),
        may_fit: Callable[[str], bool] | None = None,
    ) -> Blobs:
        """Yield the small entries from one read, and then fetch the large ones one at a time."""
        remote, fetch = self._tiers.remote, self._prefetcher.fetch

        def get(now: list[Key], later: Sequence[Key] = ()) -> list[bytes | None]:
            return remote.read(lambda store, progress: fetch(store, progress, later, now))

        def peek(keys: Sequence[Key], length: int) -> list[bytes]:
            names = [str(key) for key in keys]
            return remote.read(
                lambda store, _: [(s or [b""])[0] for s in store.peek(names, length)]
            )

        large = keys
        if len(keys) > 1 or ahead:
            blobs = [
                (key, blob)
                for key, blob in zip(keys, get(keys, ahead), strict=True)
                if blob is not None
            ]
            large = [key for key, blob in blobs if not is_whole(blob)]
            yield from ((key, blob) for key, blob in blobs if key not in large)
        for key in self._fitting(large, peek, may_fit):
            yield key, get([key])[0]

    def _fitting(
        self,
        keys: list[Key],
        peek: Callable[[Sequence[Key], int], Sequence[bytes | None]],
        may_fit: Callable[[str], bool] | None,
    ) -> Iterator[Key]:
        """Leave out the variants whose header shows that they are for other conditions."""
        if may_fit is None or len(keys) < 2:
            yield from keys
            return
        for key, start in zip(keys, peek(keys, _HEADER_BYTES), strict=True):
            try:
                guards = read_header(start or b"").get("guards")
            except EntryError:
                guards = None
            if not isinstance(guards, str) or may_fit(guards):
                yield key
            elif self.reason is Miss.ABSENT:
                self.miss(Miss.GUARD_FAILED)

    def _choose_prefetched(
        self, candidates: Callable[[], list[Key]], accept: Callable[[Entry], bool] = lambda _: True
    ) -> bool:
        prefetcher = self._prefetcher
        prefetcher.settle()
        keys = candidates()
        # A bad copy is not reported: the entry may have been mended since, and is read again.
        return self._choose(
            zip(keys, prefetcher.get(keys), strict=True), accept, remote=True, report=False
        )

    def _search_remote(self, search: Callable[[], object]) -> None:
        started, self._checking_seconds = time.monotonic(), 0.0
        try:
            with self._reporter.run.phases.of("fetching"):
                search()
                if self.entry is None:
                    # The marks of revocation are read before the build, so that its result is known
                    # to be newer than they are.
                    self._tiers.revocations.marks()
        except MemoryError:
            self.miss(Miss.OUT_OF_MEMORY)
        except StoreError as fault:
            self.miss(Miss.STORE_UNAVAILABLE, str(fault))
            self._strict_error = self._reporter.strict_error(fault)
        else:
            self._reporter.run.note_latency(time.monotonic() - started - self._checking_seconds)

    def _choose(
        self,
        blobs: Iterable[tuple[Key, bytes | None]],
        accept: Callable[[Entry], bool] = lambda _: True,
        *,
        remote: bool,
        report: bool = True,
    ) -> bool:
        asked_for, problem = self.key, None
        for key, blob in blobs:
            if blob is None:
                continue
            try:
                entry = self._tiers.decode(key, blob)
            except EntryError as error:
                problem = problem or (key, error)
                continue
            except MemoryError:
                self.miss(Miss.OUT_OF_MEMORY)
                continue
            started = time.monotonic()
            is_accepted = accept(entry)
            self._checking_seconds += time.monotonic() - started
            if is_accepted:
                self.key, self.entry, self._fetched = key, entry, blob if remote else None
                return True
            del entry, blob  # The next variant may be as large.
            if self.reason is Miss.ABSENT:
                self.miss(Miss.GUARD_FAILED)
        if problem and report:
            self.key, cause = problem
            self.reject(cause.reason, str(cause))
            self.key = asked_for
        return False

    def _record_use(self, key: Key, entry: Entry) -> float:
        """Returns the compile seconds that the hit spared."""
        self._prefetcher.drop(key)
        self._manifests.add(key)
        if self._fetched is not None:
            self._saver.keep_fetched(key, self._fetched)
        elif self._saver.touch(key):
            # This disk built the entry, so torch's own cache would have hit too, and no time was
            # saved.
            return time.monotonic() - self._started
        return self._reporter.run.credit(str(key), float(entry.header["compile_seconds"]))

    def _record_miss(self, reason: Miss) -> None:
        """Record the miss for `explain`. Where lookups nest, only the innermost is recorded."""
        key = self.key
        if key and (self.key_inputs or self._rejected) and not self._explained_inside:
            with self._reporter.suppress_errors(self._kind, "record a miss"):
                inputs = {**key.facts, **(self.key_inputs() if self.key_inputs else {})}
                miss = MissRecord(str(key), key.name, key.family, reason.value, self.detail, inputs)
                self._reporter.run.add_details_of_miss(miss)
                self._stats_publisher.record_miss(miss)
            if self._parent:
                self._parent._explained_inside = True
