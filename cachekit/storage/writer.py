"""Everything that is written to the configured store, in order, on one thread that sees bytes."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass

from cachekit.api.events import Event
from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.errors import StoreError, ValueTooLarge
from cachekit.format import hints
from cachekit.format.key import Key, digest
from cachekit.storage import revocation
from cachekit.storage.remote import RemoteStore
from cachekit.util.deadline import TICK_SECONDS, StoreClock, StoreThread
from cachekit.util.messages import error_text
from cachekit.util.reasons import Skip

_JOB_OVERHEAD_BYTES = 1024  # With this, the queue is also bounded for jobs that carry no value.
_TOUCH_BATCH = 256
_LONGEST_DEFERRAL_SECONDS = 30.0


@dataclass(frozen=True)
class Upload:
    """The write of a sealed entry."""

    key: Key
    blob: bytes


@dataclass(frozen=True)
class Refresh:
    """Keep an entry alive. If the store lacks it, upload what `own_copy` returns."""

    key: Key
    own_copy: Callable[[revocation.Marks], bytes | None] | None = None


@dataclass(frozen=True)
class MetadataWrite:
    """The write of a hint. `on_done` runs after it, or when it is given up."""

    write: Callable[[Store], object]
    size: int = 0
    frees_space: bool = False  # Such a write is tried even on a store that has just refused one.
    on_done: Callable[[], None] = lambda: None
    deferrable: bool = False  # Nobody waits for it, so it may be written later.


Job = Upload | Refresh | MetadataWrite


class Writer:
    """A bounded queue of writes, and the thread that works through it."""

    def __init__(
        self,
        remote: RemoteStore,
        settings: Settings,
        emit: Callable[[Event], None],
        *,
        is_relayed: bool = False,
    ) -> None:
        self._remote = remote
        self._ttl, self._namespace = settings.ttl, settings.namespace
        self._use = hints.use_members(settings.labels)
        # Trimming old values of labels costs requests, so only one in sixteen combinations of
        # labels does it. That is enough, since only a new combination adds a value.
        is_chosen = bool(settings.labels) and digest(*self._use).startswith("0")
        self._trims_labels = is_chosen and not is_relayed  # A worker leaves it to its parent.
        self._capacity = settings.max_entry_size + 1024 * _JOB_OVERHEAD_BYTES
        self._emit = emit
        self._changed = threading.Condition()
        self._queue: deque[Job] = deque()  # A job stays here until it is done.
        # For a store that batches hints, these wait for a flush or for some time.
        self._deferred: list[Job] = []
        self._deferred_until = 0.0
        self._queued_bytes = 0
        self._thread: StoreThread | None = None
        self._closed = False
        self.lost_uploads = 0
        self.last_fault: StoreError | None = None

    def submit(self, job: Job) -> None:
        if self._remote.outage:
            self.last_fault = self._remote.outage
            self._give_up(job, Skip.STORE_UNAVAILABLE)
            return
        with self._changed:
            fits = not self._closed and self._queued_bytes + _weight(job) <= self._capacity
            if fits:
                if self._thread is None:
                    thread = StoreThread(self._run, "cachekit-write")
                    thread.start()
                    self._thread = thread
                self._enqueue(job)
                self._queued_bytes += _weight(job)
                self._changed.notify_all()
        if not fits:
            self._give_up(job, Skip.QUEUE_FULL)

    def drain(self, seconds: float) -> bool:
        """Wait for the queue, but not for a stuck store. Return whether no upload is left in it."""
        give_up = time.monotonic() + seconds
        allowance, clock = None, StoreClock()
        while self._is_worth_waiting_for() and time.monotonic() < give_up:
            if allowance is not self._remote.write_allowance:
                allowance, clock = self._remote.write_allowance, StoreClock()
            if allowance and clock.seconds > allowance[0]:
                self.last_fault = self._remote.fail(self._remote.timed_out())._detached()
            with self._changed:
                self._changed.wait_for(lambda: not self._queue, TICK_SECONDS)
            clock.tick(self._thread)
        with self._changed:
            return not any(isinstance(job, Upload) for job in self._queue)

    def close(self) -> int:
        """Give up what is still queued, and return how many uploads that was."""
        with self._changed:
            self._closed = True
            abandoned = [*self._queue, *self._deferred]
            self._queue.clear()
            self._deferred.clear()
            self._changed.notify_all()
        for job in abandoned:
            self._give_up(job, Skip.STORE_UNAVAILABLE if self._remote.outage else Skip.EXIT_TIMEOUT)
        return sum(isinstance(job, Upload) for job in abandoned)

    def _enqueue(self, job: Job) -> None:
        can_wait = isinstance(job, Refresh) or (isinstance(job, MetadataWrite) and job.deferrable)
        if not (can_wait and self._remote.batches_hints):
            self._queue.append(job)
            return
        if not self._deferred:
            self._deferred_until = time.monotonic() + _LONGEST_DEFERRAL_SECONDS
        self._deferred.append(job)

    def _is_worth_waiting_for(self) -> bool:
        """In an outage, a thread that is not stuck in a write gives up its jobs at once."""
        with self._changed:
            self._release_deferred()
            return bool(self._queue) and not (self._remote.outage and self._remote.write_allowance)

    def _release_deferred(self) -> None:
        """Once the queue is empty, the deferred jobs join it, with all refreshes in one run."""
        if self._deferred and not self._queue:
            self._queue += sorted(self._deferred, key=lambda job: not isinstance(job, Refresh))
            self._deferred.clear()
            self._changed.notify_all()

    def _run(self) -> None:
        while batch := self._next_batch():
            first = batch[0]
            try:
                if isinstance(first, Upload):
                    self._upload(first)
                elif isinstance(first, MetadataWrite):
                    self._remote.write(first.write, first.size, despite_refusal=first.frees_space)
                    first.on_done()
                else:
                    self._refresh([job for job in batch if isinstance(job, Refresh)])
            except Exception as error:  # noqa: BLE001 - even a plugin's nonsense must not end us
                if not isinstance(error, StoreError):
                    error = self._remote.fail(StoreError(error_text(error)))
                self.last_fault = error._detached()
                if not self._closed:
                    self._give_up(first, Skip.STORE_UNAVAILABLE)
            with self._changed:
                for _ in batch if not self._closed else ():
                    self._queued_bytes -= _weight(self._queue.popleft())
                self._changed.notify_all()

    def _next_batch(self) -> list[Job]:
        """One job, or all the refreshes at the head of the queue."""
        with self._changed:
            while not (self._queue or self._closed):
                left = self._deferred_until - time.monotonic() if self._deferred else None
                if left is not None and left <= 0:
                    self._release_deferred()
                else:
                    self._changed.wait(left)
            most = hints.MAX_MANIFEST_MEMBERS if self._remote.batches_hints else _TOUCH_BATCH
            batch: list[Job] = []
            for job in self._queue:
                if not isinstance(job, Refresh) or len(batch) == most:
                    return batch or [job]
                batch.append(job)
            return batch

    def _upload(self, job: Upload) -> None:
        key = job.key
        try:
            self._remote.write(lambda it: it.put(str(key), job.blob, self._ttl), len(job.blob))
        except ValueTooLarge as fault:
            self.last_fault = fault._detached()
            self._give_up(job, Skip.TOO_LARGE)
            return
        if self._remote.batches_hints:
            self._add({key.index: [key.variant]} if key.variant else {}, hints.MAX_MEMBERS)
            # Only the record of its use says that an entry never expires, so that is written at
            # once.
            if self._ttl is None:
                self._record_use([key])
            self.submit(Refresh(key))
        else:
            self._add(hints.listings([key]), hints.MAX_MEMBERS)
            self._record_use([key])
        self._emit(Event("upload", key.kind, str(key), key.name, size=len(job.blob)))

    def _refresh(self, jobs: list[Refresh]) -> None:
        names = [str(job.key) for job in jobs]
        present = self._remote.write(lambda store: store.touch(names, self._ttl), _cost(names))
        alive = [job.key for job, is_present in zip(jobs, present, strict=True) if is_present]
        # The hints are written again, since an index may have been evicted without its entries.
        self._add(hints.listings(alive), hints.MAX_MEMBERS)
        self._record_use(alive)
        lost = {job.key: job.own_copy for job in jobs if job.own_copy and job.key not in alive}
        if lost:
            # They may have been revoked since this process began.
            marks = self._remote.write(lambda store: revocation.read(store, self._namespace))
            for key, own_copy in lost.items():
                if blob := own_copy(marks):
                    self._upload(Upload(key, blob))

    def _record_use(self, keys: list[Key]) -> None:
        names = [key.hint("use") for key in keys]
        self._add(dict.fromkeys(names, self._use), hints.MAX_USES)
        if names and self._trims_labels and not self._remote.batches_hints:
            self._remote.write(lambda store: _trim_labels(store, names), _cost(names))

    def _add(self, additions: dict[str, list[str]], limit: int) -> None:
        if additions:
            self._remote.write(
                lambda store: store.add_members(additions, limit, self._ttl), _cost(additions)
            )

    def _give_up(self, job: Job, reason: Skip) -> None:
        if isinstance(job, MetadataWrite):
            job.on_done()
        elif isinstance(job, Upload):
            self.lost_uploads += 1
            self._emit(Event("skip", job.key.kind, str(job.key), job.key.name, reason.value))


def _trim_labels(store: Store, names: list[str]) -> None:
    uses = zip(names, store.members(names, hints.MAX_USES), strict=True)
    if surplus := {name: old for name, use in uses if (old := hints.surplus_labels(use))}:
        with contextlib.suppress(StoreError):  # A job need not have the right to remove members.
            store.remove_members(surplus)


def _cost(keys: Sized) -> int:
    """A call about many keys is given as much time as a write of this size."""
    return len(keys) * 4096


def _weight(job: Job) -> int:
    size = len(job.blob) if isinstance(job, Upload) else getattr(job, "size", 0)
    return _JOB_OVERHEAD_BYTES + size
