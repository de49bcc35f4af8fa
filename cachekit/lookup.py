"""One search for an artifact: through the local and the configured store, to a hit or a miss."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from cachekit.entry import Entry
from cachekit.errors import EntryError, StoreError
from cachekit.events import Event
from cachekit.explanation import MissRecord
from cachekit.hints import MAX_MEMBERS, MAX_NEEDS
from cachekit.key import Key, is_variant_suffix
from cachekit.reasons import Miss

if TYPE_CHECKING:
    from cachekit.cache import Cache

AnyLookup = TypeVar("AnyLookup", bound="Lookup")

_enclosing: ContextVar[Lookup | None] = ContextVar("cachekit_lookup", default=None)


class Lookup:
    """A `with` block. An entry counts as a hit only if it is still held when the block ends.

    Lookups nest: a graph's kernels are found while the graph loads. The graph's compile time
    includes theirs, so an outer hit replaces the time saved by the inner ones.
    """

    def __init__(self, cache: Cache, kind: str) -> None:
        self._cache = cache
        self._kind = kind
        self.parent: Lookup | None = None
        self.key: Key | None = None
        self.entry: Entry | None = None
        self.reason: Miss | None = None
        self.detail = ""
        # Set by a layer that wants this miss recorded for `explain`: what went into its key.
        self.inputs: Callable[[], Mapping[str, str]] | None = None
        self._rejected = False
        self._explained_inside = False
        self._fetched: bytes | None = None  # Set when the entry came from the configured store.
        self._started = 0.0
        self._saved_inside = 0.0
        # Raised when the block ends, since torch swallows errors in the code that calls us.
        self._strict_error: Exception | None = None

    def __enter__(self: AnyLookup) -> AnyLookup:
        self.parent = _enclosing.get()
        self._reset = _enclosing.set(self)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        _enclosing.reset(self._reset)
        saved = self._saved_inside
        key, name = (str(self.key), self.key.name) if self.key else ("", "")
        if self.entry and self.key and error_type is None:
            saved = self._record_use(self.key, self.entry) - (time.monotonic() - self._started)
            self._cache.emit(Event("hit", self._kind, key, name, size=self.entry.size))
        elif self.reason:
            saved -= time.monotonic() - self._started if self._started else 0
            self._cache.emit(Event("miss", self._kind, key, name, self.reason.value, self.detail))
            self._record_miss(self.reason)
        if self.parent:
            self.parent._saved_inside += max(saved, 0)
            self.parent._strict_error = self.parent._strict_error or self._strict_error
        else:
            self._cache.counters.add_seconds_saved(saved)
            if self.key:
                self._cache.fleet.send_counters()
        if self._strict_error and error_type is None:
            raise self._strict_error

    def find(self, key: Key, *, mutable: bool = False) -> Entry | None:
        """The entry under `key`. Of a `mutable` one, any copy but the store's may be stale."""

        def search_remote() -> None:
            if mutable or not self._choose_prefetched(lambda: [key]):
                self._choose([key], self._fetch([key]), remote=True)

        self._begin(key)
        if mutable or not self._choose([key], self._cache.local().get([key]), remote=False):
            self._search_remote(search_remote)
        return self.entry

    def find_variant(self, key: Key, accept: Callable[[Entry], bool]) -> Entry | None:
        """The most recently used variant of `key` that `accept` takes. It may be called again."""
        cache, local = self._cache, self._cache.local()

        def variants(suffixes: Iterable[str]) -> list[Key]:
            # The index is unsigned: it can name only variants of the key that we asked for.
            return [key.with_suffix(suffix) for suffix in suffixes if is_variant_suffix(suffix)]

        def search_remote() -> None:
            prefetch = cache.prefetch
            if self._choose_prefetched(
                lambda: variants(one.variant for one in prefetch.variants(key)), accept
            ):
                return
            names = [key.index, key.needs]
            index, needs = cache.remote.read(lambda store, _: store.members(names, MAX_NEEDS))
            cache.needs.was_read(key, needs)
            if keys := variants(list(index)[:MAX_MEMBERS]):
                ahead = [one for one in prefetch.lacking(needs, local) if one not in keys]
                self._choose(keys, self._fetch(keys, ahead), accept, remote=True)

        self._begin(key)
        if self.parent is None:
            cache.needs.begin_graph(key)
        keys = variants(local.variants(key))
        if not self._choose(keys, local.get(keys), accept, remote=False):
            self._search_remote(search_remote)
        return self.entry

    def miss(self, reason: Miss, detail: str = "") -> None:
        self.entry, self.reason, self.detail = None, reason, detail

    def reject(self, reason: Miss, detail: str) -> None:
        """A miss because of what was stored: a fault, not just an absence."""
        self.miss(reason, detail)
        if not self._rejected:
            self._rejected = True
            self._strict_error = self._cache.report_bad_entry(self._kind, self.key, reason, detail)

    def _begin(self, key: Key) -> None:
        self.key, self._started = key, self._started or time.monotonic()
        self.miss(Miss.ABSENT)

    def _fetch(self, keys: list[Key], ahead: Sequence[Key] = ()) -> list[bytes | None]:
        fetch = self._cache.prefetch.fetch
        return self._cache.remote.read(lambda store, progress: fetch(store, progress, ahead, keys))

    def _choose_prefetched(
        self, candidates: Callable[[], list[Key]], accept: Callable[[Entry], bool] = lambda _: True
    ) -> bool:
        prefetch = self._cache.prefetch
        prefetch.settle()
        keys = candidates()
        # A bad copy is not reported: the entry may have been mended since, and is read again.
        return self._choose(keys, prefetch.get(keys), accept, remote=True, report=False)

    def _search_remote(self, search: Callable[[], object]) -> None:
        try:
            search()
        except StoreError as fault:
            self.miss(Miss.STORE_UNAVAILABLE, str(fault))
            self._strict_error = self._cache.strict_error(fault)

    def _choose(
        self,
        keys: list[Key],
        blobs: list[bytes | None],
        accept: Callable[[Entry], bool] = lambda _: True,
        *,
        remote: bool,
        report: bool = True,
    ) -> bool:
        asked_for, problem = self.key, None
        for key, blob in zip(keys, blobs, strict=True):
            if blob is None:
                continue
            try:
                entry = self._cache.decode(key, blob)
            except EntryError as error:
                problem = problem or (key, error)
                continue
            if accept(entry):
                self.key, self.entry, self._fetched = key, entry, blob if remote else None
                return True
            if self.reason is Miss.ABSENT:
                self.miss(Miss.GUARD_FAILED)
        if problem and report:
            self.key, cause = problem
            self.reject(cause.reason, str(cause))
            self.key = asked_for
        return False

    def _record_use(self, key: Key, entry: Entry) -> float:
        """Returns the compile seconds that the hit spared."""
        self._cache.prefetch.drop(key)
        self._cache.needs.add(key)
        if self._fetched is not None:
            self._cache.keep_fetched(key, self._fetched)
        elif self._cache.keep(key):
            return time.monotonic() - self._started  # torch's own files would have served as well.
        return float(entry.header["compile_seconds"])

    def _record_miss(self, reason: Miss) -> None:
        """Of nested misses, the innermost has the cause."""
        key = self.key
        if key and (self.inputs or self._rejected) and not self._explained_inside:
            with self._cache.contained(self._kind, "record a miss"):
                inputs = {**key.facts, **(self.inputs() if self.inputs else {})}
                self._cache.fleet.record_miss(
                    MissRecord(str(key), key.name, key.family, reason.value, self.detail, inputs)
                )
            if self.parent:
                self.parent._explained_inside = True
