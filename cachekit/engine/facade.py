"""The `Cache` that layers are given."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar

from cachekit import handles
from cachekit.api.cache import Claim, Gate, Leases, Lookup, Snapshot
from cachekit.api.events import Event
from cachekit.api.kind import Kind
from cachekit.config.settings import Settings
from cachekit.engine.claim import FleetClaim
from cachekit.engine.session import Session
from cachekit.format import seal
from cachekit.format.entry import Files
from cachekit.format.key import Key, digest, digest_facts
from cachekit.plugin_manager import PluginManager
from cachekit.reporting.counters import Counters
from cachekit.reporting.explanation import KEY_PART, MissRecord
from cachekit.storage.relay import Address
from cachekit.util.messages import error_text
from cachekit.util.reasons import Miss

T = TypeVar("T")


class CacheFacade:
    """Implements `cachekit.Cache` on the current session, so layers keep working after a fork."""

    def __init__(
        self, settings: Settings, plugins: PluginManager, counters: Counters | None = None
    ) -> None:
        self.settings = settings
        self.plugins = plugins
        self.signer = seal.signer_id(settings.secret)
        self.session = Session(settings, plugins, counters or Counters())
        self._states: dict[type, Any] = {}

    @property
    def leases(self) -> Leases:
        return self.session.leases

    @property
    def gate(self) -> Gate:
        return self.session.gate

    def state(self, kind: type[T]) -> T:
        state: T = self._states[kind] if kind in self._states else kind()
        return self._states.setdefault(kind, state)  # type: ignore[no-any-return]

    def facts(self, kind: str, subject: object = None) -> dict[str, str]:
        return self.plugins.fingerprint(kind, subject)

    def key(
        self,
        kind: str,
        name: str,
        identify: Callable[[], Iterable[str | bytes]],
        subject: object = None,
    ) -> Key | None:
        return self.claim(self.plugins.kind_named(kind), name, identify, subject=subject).key

    def claim(
        self,
        kind: Kind,
        name: str,
        identify: Callable[[], Iterable[str | bytes]],
        restore: Callable[[Files], object] = dict,
        *,
        subject: object = None,
        facts: Mapping[str, str] | None = None,
    ) -> Claim:
        key = bypass = None
        try:
            if self.plugins.is_switched_off(kind):
                bypass = Event("miss", kind.name, "", name, Miss.SWITCHED_OFF.value)
            else:
                facts = {**self.plugins.fingerprint(kind, subject), **(facts or {})}
                parts = list(identify())
                key = self.make_key(kind.name, name, [*parts, digest_facts(facts)], facts)
        except Exception as error:  # noqa: BLE001 - the result is a miss, never a weaker key
            self.emit(
                Event("miss", kind.name, "", name, Miss.NO_KEY_FACTS.value, error_text(error))
            )
            self.session.reporter.missing_facts(kind.name, error)
        if key and kind.is_explained:
            digests = {f"{KEY_PART}{n}": digest(part)[:12] for n, part in enumerate(parts, 1)}
            key = replace(key, facts={**key.facts, **digests}, family=digest(name)[:16])
        return FleetClaim(lambda: self.session, kind, key, bypass, restore)

    def make_key(
        self, kind: str, name: str, parts: Iterable[str | bytes], facts: Mapping[str, str]
    ) -> Key:
        full_digest = digest(kind, self.signer, *parts)
        return Key(self.settings.namespace, kind, full_digest, name=name, facts=facts)

    def load(self, key: Key, restore: Callable[[Files], T], *, mutable: bool = False) -> T | None:
        with self.lookup(key.kind) as lookup:
            if found := lookup.find(key, mutable=mutable):
                try:
                    return restore(found.files)
                except Exception as error:  # noqa: BLE001 - the caller builds it instead
                    lookup.reject(Miss.UNLOADABLE, error)
        return None

    def lookup(self, kind: str, *, counted: bool = True) -> AbstractContextManager[Lookup]:
        return self.session.lookup(kind, counted=counted)

    def save(self, key: Key, snapshot: Callable[[], Files | Snapshot], seconds: float) -> None:
        if key.kind not in self.plugins.kinds:  # No claim has shown this work to the gate.
            self.gate.begin_work(key.name, key.kind)
        self.session.saver.save(key, snapshot, seconds)

    def touch(self, key: Key) -> bool:
        return self.session.saver.touch_compilers_copy(key)

    def withdraw(self, key: Key) -> None:
        self.session.prefetcher.drop(key)
        self.session.saver.withdraw(key)

    def serialize(self, obj: object) -> Snapshot:
        state, stripped = handles.strip(obj, self.plugins)
        return Snapshot({handles.STATE_FILE: state}, stripped)

    def deserialize(self, files: Files) -> Any:
        return handles.rehydrate(files[handles.STATE_FILE], self.plugins, self.signer)

    def emit(self, event: Event, *, explain: bool = False) -> None:
        self.session.reporter.emit(event)
        if explain:
            with self.suppress_errors(event.kind, "record a miss"):
                miss = MissRecord("", event.name, "", event.reason, event.detail)
                self.session.stats_publisher.record_miss(miss)

    def report_fault(self, topic: str, kind: str, text: str, reason: str = "error") -> None:
        try:
            self.session.reporter.fault(topic, kind, text, reason)
        finally:
            self.session.stats_publisher.send_counters()

    def suppress_errors(self, kind: str, task: str) -> AbstractContextManager[None]:
        return self.session.reporter.suppress_errors(kind, task)

    def flush(self, seconds: float | None = None) -> bool:
        return self.session.tiers.flush(seconds)

    def close(self) -> None:
        self._states.clear()
        self.session.prefetcher.clear()
        self.session.close()

    def after_fork(self, counters: Counters) -> None:
        """Start a new session in the child. The parent's threads and locks are of no use there."""
        inherited = self.session.tiers
        self.session = Session(self.settings, self.plugins, counters, inherited.parent)
        self.session.tiers.synchronous = True
        self.session.tiers.inherit_outage(inherited.outage)

    def use_relay(self, parent: Address) -> None:
        """Reach the store through the parent process from now on."""
        if parent != self.session.tiers.parent:
            self.session.tiers.close()
            counters = self.session.reporter.counters
            self.session = Session(self.settings, self.plugins, counters, parent)
