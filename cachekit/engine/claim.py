"""The one way to look up an artifact, or else to have it built, once for a fleet."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from cachekit.api.cache import Lookup, Snapshot
from cachekit.api.events import Event
from cachekit.api.kind import Kind, Stage
from cachekit.engine.session import Session
from cachekit.errors import Refused
from cachekit.format.entry import Entry, Files
from cachekit.format.key import Key
from cachekit.util.reasons import Miss


class FleetClaim:
    """Implements `cachekit.Claim`. Without a key, `bypass` is the miss that its work counts as."""

    def __init__(
        self,
        session: Callable[[], Session],
        kind: Kind,
        key: Key | None,
        bypass: Event | None,
        restore: Callable[[Files], object],
    ) -> None:
        self._session, self._kind, self._bypass, self._restore = session, kind, bypass, restore
        self.key, self.hit = key, False
        self.value: Any = None
        self._started, self._has_tried = 0.0, False

    def __enter__(self) -> "FleetClaim":
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._session().gate.enforced())
            stack.enter_context(self._session().leases.scope())
            self.begin()
            self._scope = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._scope.__exit__(*error)

    def begin(self) -> bool:
        if (key := self.key) and not self.hit:
            with self._session().lookup(key.kind) as lookup:
                lookup.key_inputs = dict if self._kind.is_explained else None
                lookup.find_or_lease(key, lambda: self._search(lookup, key))
        if not self.hit:
            self._begin_work()
        return self.hit

    def load(self) -> bool:
        if (key := self.key) and not self.hit:
            with self._session().lookup(key.kind) as lookup:
                self._search(lookup, key)
                lookup.defer_miss()
        return self.hit

    def store(
        self,
        snapshot: Callable[[], Files | Snapshot],
        seconds: float | None = None,
        *,
        variant: str = "",
    ) -> None:
        if not self._started:
            self._begin_work()
        if self.key:
            self.key = self.key.for_guards(variant) if self._kind.has_variants else self.key
            taken = time.monotonic() - self._started if seconds is None else seconds
            self._session().saver.save(self.key, snapshot, taken)

    def touch(self) -> bool:
        return self.key is None or self._session().saver.touch_compilers_copy(self.key)

    @property
    def revocation(self) -> str:
        return self._session().tiers.revocations.generation(self.key) if self.key else ""

    def _search(self, lookup: Lookup, key: Key) -> bool:
        if self._kind.has_variants:
            if lookup.find_variant(key, lambda entry: self._try(lookup, entry)):
                self.key = lookup.key
        # A copy that would not restore may have been replaced in the store since.
        elif entry := lookup.find(key, mutable=self._has_tried):
            self._has_tried = True
            if self._try(lookup, entry) and self._kind.stage is Stage.TUNING:
                # Tuning runs at a first launch, so no graph's compile time includes it.
                self._session().reporter.credit_once(str(key), entry.header["compile_seconds"])
        return self.hit

    def _try(self, lookup: Lookup, entry: Entry) -> bool:
        try:
            self.value, self.hit = self._restore(entry.files), True
        except Refused as refusal:
            if lookup.reason is not Miss.GUARD_FAILED:  # The most recently used variant says most.
                lookup.miss(Miss.GUARD_FAILED, str(refusal))
        except Exception as error:  # noqa: BLE001 - the caller builds it instead
            lookup.reject(Miss.UNLOADABLE, error)
        return self.hit

    def _begin_work(self) -> None:
        session = self._session()
        if self._bypass:
            session.reporter.emit(self._bypass)
        if self._kind.is_gated:
            session.gate.begin_work(self.key.name if self.key else "", self._kind.name)
        self._started = time.monotonic()
