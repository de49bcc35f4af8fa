"""The two places where entries are kept, and the writer thread between them."""

import sys
import threading
from collections.abc import Callable

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.errors import StoreError
from cachekit.format import entry
from cachekit.format.entry import Entry
from cachekit.format.key import Key
from cachekit.reporting.reporter import Reporter
from cachekit.storage import relay
from cachekit.storage.local import LocalCopies, local_folder
from cachekit.storage.remote import RemoteStore
from cachekit.storage.revocation import Revocations
from cachekit.storage.writer import Job, Upload, Writer
from cachekit.util.deadline import call_within
from cachekit.util.messages import warn_once


class Tiers:
    """The local copies and the remote store. A compile worker reaches that through its `parent`."""

    def __init__(
        self,
        settings: Settings,
        open_store: Callable[[str], Store],
        reporter: Reporter,
        parent: relay.Address | None = None,
    ) -> None:
        self._settings = settings
        self._open_store = open_store
        self._reporter = reporter
        self.parent = parent
        # A process that may end without running `atexit` has to finish each upload at once.
        self.synchronous = settings.strict
        self._local: LocalCopies | None = None
        self._remote = RemoteStore(settings, self._open_remote, reporter.store_fault)
        self._writer = Writer(self._remote, settings, reporter.emit, is_relayed=bool(parent))
        self.revocations = Revocations(
            settings.namespace, lambda: self.remote, lambda marks: self.local().remember(marks)
        )
        self._inherited_outage: StoreError | None = None
        self._reported_losses = 0
        self._relay: relay.Relay | None = None
        self._relay_lock = threading.Lock()
        self.on_relayed: Callable[[], None] = lambda: None

    def local(self) -> LocalCopies:
        """The local copies in Inductor's current cache folder."""
        path, copies = local_folder(), self._local
        if copies is None or copies.path != path:
            copies = LocalCopies(path, self._open_store, self._settings, self.revocations)
            self._local = copies
        return copies

    @property
    def remote(self) -> RemoteStore:
        # The breaker trips here, because starting its thread inside a fork handler is unsafe.
        outage, self._inherited_outage = self._inherited_outage, None
        if outage:
            self._remote.fail(outage)
        return self._remote

    @property
    def outage(self) -> StoreError | None:
        return self._inherited_outage or self._remote.outage

    @property
    def may_end_abruptly(self) -> bool:
        return self.synchronous or _is_multiprocessing_child()

    def inherit_outage(self, outage: StoreError | None) -> None:
        """Do not wait for a store that the parent process has already waited for."""
        self._inherited_outage = outage

    def relay_address(self) -> relay.Address:
        """Where compile workers can reach the remote store through this process."""
        with self._relay_lock:
            self.remote.open()
            self._relay = self._relay or relay.Relay(self._for_worker, self.remote.latency_seconds)
        return self._relay.address

    def _for_worker(self) -> Store | None:
        self.on_relayed()
        return self.remote.for_background()

    def decode(self, key: Key, blob: bytes) -> Entry:
        """Check the seal of what a tier returned, and unpack it. It raises `EntryError`."""
        return entry.decode(blob, str(key), self._settings.secret, self._settings.max_entry_size)

    def submit(self, job: Job) -> None:
        """Queue a write to the remote store."""
        self.remote.open()
        lost_before = self._writer.lost_uploads
        with self._reporter.suppress_errors("", "start an upload"):
            self._writer.submit(job)
        if isinstance(job, Upload) and self.may_end_abruptly:
            has_failed = not self.drain() or self._writer.lost_uploads > lost_before
            fault = self._writer.last_fault
            if has_failed and fault and (error := self._reporter.strict_error(fault)):
                raise error

    def drain(self) -> bool:
        """Wait for the queue unless the store is degraded. `flush` still reports any loss."""
        return self._writer.drain(0 if self.remote.is_degraded else self._settings.flush_timeout)

    def flush(self, seconds: float | None = None) -> bool:
        """Return False if an upload is unfinished, or has been lost since the last call."""
        is_done = self._writer.drain(self._settings.flush_timeout if seconds is None else seconds)
        reported, self._reported_losses = self._reported_losses, self._writer.lost_uploads
        return is_done and reported == self._reported_losses

    def close(self) -> None:
        try:
            self.drain()
        finally:
            abandoned = self._writer.close()
            if abandoned and not self.remote.is_degraded:
                warn_once(
                    "flush",
                    f"{abandoned} uploads were not finished in time. The next run on this disk "
                    "sends them; to wait longer, raise CACHEKIT_FLUSH_TIMEOUT.",
                )
            self.remote.close()

    def _open_remote(self) -> Store:
        if self.parent:
            return relay.RelayedStore(self.parent)
        store = self._open_store(self._settings.url)
        if self._settings.needs_restricted_writers and not call_within(
            self._settings.timeout, lambda _: store.restricts_writers()
        ):
            store.close()
            raise StoreError.open_to_all()
        return store


def _is_multiprocessing_child() -> bool:
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None
