"""All that a layer calls: name an artifact, load it, save it. No fault gets past these methods."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from cachekit import entry, relay, seal
from cachekit.entry import Entry, Files
from cachekit.errors import CachekitError, EntryError, Refused, StoreError
from cachekit.events import Counters, Event
from cachekit.fleet import FleetReport
from cachekit.header import make_header
from cachekit.key import Key, digest, digest_facts
from cachekit.lease import Leases
from cachekit.local import Local, local_folder
from cachekit.lookup import Lookup
from cachekit.messages import describe, redact_url, warn_once
from cachekit.needs import Needs
from cachekit.plugins import Plugins
from cachekit.prefetch import Prefetch
from cachekit.reasons import Miss, Skip
from cachekit.remote import Remote
from cachekit.settings import Settings
from cachekit.store import Store
from cachekit.writer import Job, Note, Refresh, Upload, Writer

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """An artifact's files, with a count of the handles that were stripped from it, by rule."""

    files: Files
    stripped: Mapping[str, int] = field(default_factory=dict)


class Cache:
    """Given to each layer. `key`, `load` and `save` are public; the rest is private.

    The callables that these take run on the calling thread, and may raise: that costs one entry.
    """

    def __init__(
        self, settings: Settings, plugins: Plugins, counters: Counters | None = None
    ) -> None:
        self.settings = settings
        self.plugins = plugins
        self.counters = counters or Counters()
        self.signer = seal.signer_id(settings.secret)
        # A process that may end without running `atexit` has to finish each upload at once.
        self.synchronous = settings.strict
        self._local: Local | None = None
        self._relay: relay.Relay | None
        self._relay_lock: threading.Lock
        self._parent_relay: relay.Address | None = None
        self._connect()

    def key(
        self,
        kind: str,
        name: str,
        identify: Callable[[], Iterable[str | bytes]],
        subject: object = None,
    ) -> Key | None:
        """A key over the parts from `identify` and the plugins' facts, or None if one failed."""
        try:
            facts = self.plugins.fingerprint(kind, subject)
            return self.make_key(kind, name, [*identify(), digest_facts(facts)], facts)
        except Exception as error:  # noqa: BLE001 - a miss, never a weaker key
            self.emit(Event("miss", kind, "", name, Miss.NO_KEY_FACTS.value, describe(error)))
            self.report_missing_facts(kind, error)
            return None

    def load(self, key: Key, restore: Callable[[Files], T], *, mutable: bool = False) -> T | None:
        """What `restore` makes of the verified files under `key`, or None for a miss."""
        with self.lookup(key.kind) as lookup:
            if found := lookup.find(key, mutable=mutable):
                try:
                    return restore(found.files)
                except Exception as error:  # noqa: BLE001 - the caller builds it instead
                    lookup.reject(Miss.UNLOADABLE, describe(error))
        return None

    def save(self, key: Key, snapshot: Callable[[], Files | Snapshot], seconds: float) -> None:
        """Store what this machine took `seconds` to build. The upload is in the background."""
        try:
            blob = self._encode(key, snapshot(), seconds)
        except Exception as error:  # noqa: BLE001 - costs this entry, never the job
            self._report_unsaved(key, error)
            return
        if blob is None:
            self._skip(key, Skip.VETOED)
            return
        self.local().put(key, blob, built_here=True)
        if self.settings.read_only:
            self._skip(key, Skip.READ_ONLY)
        else:
            self.submit(Upload(key, blob))
            self.needs.add(key)

    def make_key(
        self, kind: str, name: str, parts: Iterable[str | bytes], facts: Mapping[str, str]
    ) -> Key:
        """For a layer whose `parts` already cover the facts."""
        full_digest = digest(kind, self.signer, *parts)
        return Key(self.settings.namespace, kind, full_digest, name=name, facts=facts)

    def lookup(self, kind: str) -> Lookup:
        return Lookup(self, kind)

    def keep(self, key: Key) -> bool:
        """Record that a local copy was used. Returns whether this machine built it.

        If it did, and the store lacks the entry, the entry is uploaded.
        """
        tier = self.local()
        built_here = tier.touch(key)
        if not self.settings.read_only:
            own_copy = functools.partial(self._own_copy, tier, key) if built_here else None
            self.submit(Refresh(key, own_copy))
            if built_here:
                self.needs.add(key)
        return built_here

    def keep_fetched(self, key: Key, blob: bytes) -> None:
        self.local().put(key, blob, built_here=False)
        if not self.settings.read_only:
            self.submit(Refresh(key))

    def withdraw(self, key: Key) -> None:
        """Delete an entry that has been found wrong: here, and in the store if we may write."""
        self.prefetch.drop(key)
        self.local().delete(key)
        if not self.settings.read_only:
            self.submit(Note(lambda store: store.delete([str(key)]), frees_space=True))
            self._flush_unasked()  # In strict mode the job ends next.

    def submit(self, job: Job) -> None:
        self.remote.open()
        with self.contained("", "start an upload"):
            self._writer.submit(job)
        must_wait = isinstance(job, Upload) and (self.synchronous or _is_multiprocessing_child())
        if must_wait and not self._flush_unasked():
            fault = self._writer.last_fault
            if fault and (error := self.strict_error(fault)):
                raise error

    def decode(self, key: Key, blob: bytes) -> Entry:
        return entry.decode(blob, str(key), self.settings.secret, self.settings.max_entry_size)

    def local(self) -> Local:
        path, tier = local_folder(), self._local
        if tier is None or tier.path != path:
            open_store = functools.partial(self.plugins.open_store, settings=self.settings)
            tier = self._local = Local(path, open_store, self.settings)
        return tier

    def flush(self, seconds: float | None = None) -> bool:
        return self._writer.flush(self.settings.flush_timeout if seconds is None else seconds)

    def close(self) -> None:
        try:
            self._flush_unasked()
        finally:
            abandoned = self._writer.close()
            if abandoned and not self.remote.has_cost_enough:
                warn_once(
                    "flush",
                    f"{abandoned} uploads were not finished in time. The next run on this disk "
                    "sends them; to wait longer, raise CACHEKIT_FLUSH_TIMEOUT.",
                )
            self.remote.close()

    def after_fork(self, counters: Counters) -> None:
        """In the child: the parent keeps its queue, and its threads and locks are of no use."""
        outage = self.remote.outage
        self.counters, self.synchronous, self._local = counters, True, None
        self._connect()
        self._inherited_outage = outage

    def inherit_outage(self, outage: StoreError | None) -> None:
        """Do not wait for a store that the parent process has already waited for."""
        self._inherited_outage = outage

    def relay_address(self) -> relay.Address:
        """For compile workers, which then use this process's connections."""
        with self._relay_lock:
            self._relay = self._relay or relay.Relay(self.remote.for_background)
        return self._relay.address

    def use_relay(self, address: relay.Address) -> None:
        if address != self._parent_relay:
            self.close()
            self._parent_relay = address
            self._connect()

    @property
    def remote(self) -> Remote:
        # Not at the fork itself, where starting the breaker's thread would be unsafe.
        outage, self._inherited_outage = self._inherited_outage, None
        if outage:
            self._remote.fail(outage)
        return self._remote

    def emit(self, event: Event) -> None:
        self.counters.count(event)
        self.plugins.event(event)

    @contextlib.contextmanager
    def contained(self, kind: str, task: str) -> Iterator[None]:
        """For a layer's optional work: if it fails, warn and go on."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 - never the job's problem
            self.report_fault(f"{kind} {task}", kind, f"could not {task}: {describe(error)}.")

    def strict_error(self, fault: StoreError) -> CachekitError | None:
        return CachekitError(self._explain(fault)) if self.settings.strict else None

    def report_bad_entry(
        self, kind: str, key: Key | None, reason: Miss, detail: str
    ) -> CachekitError | None:
        """Returns the error to raise in strict mode."""
        text = f"ignored the entry {key} ({reason.value}): {detail}."
        self.emit(Event("fault", kind, str(key), reason=reason.value, detail=detail))
        if self.settings.strict:
            return CachekitError(text)
        repairer = "a read-write job" if self.settings.read_only else "this job"
        warn_once("entry", f"{text} It is compiled again, and {repairer} replaces it.")
        return None

    def report_fault(self, topic: str, kind: str, text: str, reason: str = "error") -> None:
        self.emit(Event("fault", kind, reason=reason, detail=text))
        if self.settings.strict:
            raise CachekitError(text)
        warn_once(topic, text)

    def report_missing_facts(self, kind: str, error: Exception) -> None:
        if isinstance(error, Refused):  # Expected, and so no fault.
            warn_once("facts", f"{error}, so code that depends on it is not cached.")
        else:
            cause = f"cannot tell what {kind} artifacts depend on ({describe(error)})"
            self.report_fault("facts", kind, f"{cause}, so they are not cached.")

    def _flush_unasked(self) -> bool:
        return self.flush(0 if self.remote.has_cost_enough else None)

    def _open_store(self) -> Store:
        if self._parent_relay:
            return relay.RelayedStore(self._parent_relay)
        return self.plugins.open_store(self.settings.url, self.settings)

    def _connect(self) -> None:
        self._inherited_outage = None
        self._relay, self._relay_lock = None, threading.Lock()
        self._remote = Remote(self.settings, self._open_store, self._report_store_fault)
        self._writer = Writer(self._remote, self.settings, self.emit)
        # Not from the job's generator, which every rank may have seeded alike.
        self.audits = random.SystemRandom().random() < self.settings.audit
        self.leases = Leases(self)
        self.fleet = FleetReport(self)
        self.needs = Needs(self)
        self.prefetch = Prefetch(self)

    def _encode(self, key: Key, made: Files | Snapshot, seconds: float) -> bytes | None:
        snapshot = made if isinstance(made, Snapshot) else Snapshot(made)
        header = make_header(
            str(key),
            key.kind,
            key.name,
            compile_seconds=seconds,
            family=key.family,
            facts=key.facts,
            labels=self.settings.labels,
            stripped=snapshot.stripped,
        )
        if not self.plugins.should_store(header):
            return None
        settings = self.settings
        return entry.encode(header, snapshot.files, settings.secret, settings.max_entry_size)

    def _own_copy(self, tier: Local, key: Key) -> bytes | None:
        try:
            blob = tier.built_here(key)
            return (
                blob if blob and self.plugins.should_store(self.decode(key, blob).header) else None
            )
        except Exception:  # noqa: BLE001 - damaged or vetoed; the writer thread must live on
            return None

    def _skip(self, key: Key, reason: Skip, detail: str = "") -> None:
        self.emit(Event("skip", key.kind, str(key), key.name, reason.value, detail))

    def _report_unsaved(self, key: Key, error: Exception) -> None:
        what = f"did not store the {key.kind} entry {key.name}"
        if isinstance(error, EntryError) and error.reason is Miss.TOO_LARGE:
            self._skip(key, Skip.TOO_LARGE, str(error))
            warn_once("size", f"{what}: {error}. Raise CACHEKIT_MAX_ENTRY_SIZE to store it.")
        elif isinstance(error, Refused):
            self._skip(key, Skip.REFUSED, str(error))
            warn_once("refused", f"{what}: {error}.")
        else:
            self._skip(key, Skip.REFUSED, describe(error))
            self.report_fault("refused", key.kind, f"{what}: {describe(error)}.")

    def _explain(self, fault: StoreError) -> str:
        verb = "write to" if fault.writes_only else "use"
        remedy = f" {fault.remedy}." if fault.remedy else ""
        return f"cannot {verb} {redact_url(self.settings.url)}: {str(fault).rstrip('.')}.{remedy}"

    def _report_store_fault(self, fault: StoreError) -> None:
        self.emit(Event("fault", reason=Miss.STORE_UNAVAILABLE.value, detail=str(fault)))
        effect = "It is still read." if fault.writes_only else "The job goes on without it."
        effect = "The rest of it is still used." if fault.some_keys else effect
        topic = f"store {redact_url(self.settings.url)} {fault.writes_only}"
        warn_once(topic, self._explain(fault) + ("" if self.settings.strict else f" {effect}"))


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None
