"""Everything that is written to the configured store, in order, on one thread that sees bytes."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from cachekit.errors import StoreError
from cachekit.events import Event
from cachekit.key import Key
from cachekit.local import MAX_VARIANTS
from cachekit.reasons import Skip
from cachekit.remote import Remote
from cachekit.settings import Settings
from cachekit.store import Store

_JOB_OVERHEAD_BYTES = 1024  # So that jobs without a value are bounded too.
_TOUCH_BATCH = 256
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Upload:
    key: Key
    blob: bytes


@dataclass(frozen=True)
class Refresh:
    """Keep an entry alive. If the store lacks it, upload what `own_copy` returns."""

    key: Key
    own_copy: Callable[[], bytes | None] | None = None


class Writer:
    def __init__(self, remote: Remote, settings: Settings, emit: Callable[[Event], None]) -> None:
        self._remote = remote
        self._ttl = settings.ttl
        self._capacity = settings.max_entry_size + 1024 * _JOB_OVERHEAD_BYTES
        self._emit = emit
        self._changed = threading.Condition()
        self._queue: deque[Upload | Refresh] = deque()  # A job stays here until it is done.
        self._queued_bytes = 0
        self._thread: threading.Thread | None = None
        self._closed = False
        self._lost_upload = False
        self.last_fault: StoreError | None = None

    def submit(self, job: Upload | Refresh) -> None:
        self._remote.open()
        if self._remote.outage:
            self.last_fault = self._remote.outage
            self._skip(job, Skip.STORE_UNAVAILABLE)
            return
        with self._changed:
            fits = self._queued_bytes + _weight(job) <= self._capacity
            if fits:
                if self._thread is None:
                    thread = threading.Thread(target=self._run, name="cachekit-write", daemon=True)
                    thread.start()
                    self._thread = thread
                self._queue.append(job)
                self._queued_bytes += _weight(job)
                self._changed.notify_all()
        if not fits:
            self._skip(job, Skip.QUEUE_FULL)

    def flush(self, seconds: float) -> bool:
        """Wait for the queue, but not for a stuck store. True if no upload is left or was lost."""
        give_up = time.monotonic() + seconds
        while self._queue and not self._remote.outage and time.monotonic() < give_up:
            if time.monotonic() > self._remote.write_due:
                self.last_fault = self._remote.fail(self._remote.timed_out())
            with self._changed:
                self._changed.wait_for(lambda: not self._queue, _POLL_SECONDS)
        lost, self._lost_upload = self._lost_upload, False
        return not self._queue and not lost

    def close(self) -> int:
        """Give up what is still queued, and return how many uploads that was."""
        with self._changed:
            self._closed = True
            abandoned = [job for job in self._queue if isinstance(job, Upload)]
            self._queue.clear()
            self._changed.notify_all()
        for job in abandoned:
            self._skip(job, Skip.STORE_UNAVAILABLE if self._remote.outage else Skip.EXIT_TIMEOUT)
        return len(abandoned)

    def _run(self) -> None:
        while batch := self._next_batch():
            try:
                if isinstance(batch[0], Upload):
                    self._upload(batch[0])
                else:
                    self._refresh([job for job in batch if isinstance(job, Refresh)])
            except StoreError as fault:
                self.last_fault = fault
                if not self._closed:
                    self._skip(batch[0], Skip.STORE_UNAVAILABLE)
            with self._changed:
                for _ in batch if not self._closed else ():
                    self._queued_bytes -= _weight(self._queue.popleft())
                self._changed.notify_all()

    def _next_batch(self) -> list[Upload | Refresh]:
        """One upload, or the refreshes at the head of the queue."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            batch: list[Upload | Refresh] = []
            for job in self._queue:
                if isinstance(job, Upload) or len(batch) == _TOUCH_BATCH:
                    return batch or [job]
                batch.append(job)
            return batch

    def _upload(self, job: Upload) -> None:
        key = job.key
        self._remote.write(lambda store: store.put(str(key), job.blob, self._ttl), len(job.blob))
        self._list_variant(key)
        self._emit(Event("upload", key.kind, str(key), key.name, size=len(job.blob)))

    def _refresh(self, jobs: list[Refresh]) -> None:
        names = [str(job.key) for job in jobs] + [job.key.index for job in jobs if job.key.variant]
        present = self._remote.write(lambda store: store.touch(names, self._ttl))
        for job, is_present in zip(jobs, present, strict=False):
            if job.own_copy is None:
                continue
            if is_present:
                self._list_variant(job.key)  # The index may have been evicted without the entry.
            elif blob := job.own_copy():
                self._upload(Upload(job.key, blob))

    def _list_variant(self, key: Key) -> None:
        def add(store: Store) -> None:
            store.add_member(key.index, key.variant, MAX_VARIANTS, self._ttl)

        if key.variant:
            self._remote.write(add)

    def _skip(self, job: Upload | Refresh, reason: Skip) -> None:
        if isinstance(job, Upload):
            self._lost_upload = True
            self._emit(Event("skip", job.key.kind, str(job.key), job.key.name, reason.value))


def _weight(job: Upload | Refresh) -> int:
    return _JOB_OVERHEAD_BYTES + (len(job.blob) if isinstance(job, Upload) else 0)
