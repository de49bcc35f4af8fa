"""Writes the record of this process's run, to the store and to `CACHEKIT_REPORT`."""

import contextlib
import dataclasses
import multiprocessing.util
import os
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.engine.stats_publisher import StatsPublisher
from cachekit.format import header
from cachekit.format.key import Key
from cachekit.reporting import explanation, record_files, run_record
from cachekit.reporting.explanation import Explanation
from cachekit.reporting.run_log import CostedMiss, RunLog
from cachekit.reporting.run_record import Record
from cachekit.storage import record_store
from cachekit.storage.tiers import Tiers
from cachekit.storage.writer import MetadataWrite
from cachekit.util.deadline import call_within
from cachekit.util.messages import error_text, warn_once

QUIET_SECONDS = 3.0  # After so long without a compile, a start is taken to have ended.
_MISSES, _CAUSES = 5, 6
_TYPICAL_BYTES = 4096


class RunPublisher:
    """The record is written again whenever there is news and the process has gone quiet."""

    def __init__(
        self,
        tiers: Tiers,
        log: RunLog,
        settings: Settings,
        stats: StatsPublisher,
        open_store: Callable[[str], Store],
    ) -> None:
        self._tiers, self._log, self._settings, self._stats = tiers, log, settings, stats
        self._id, self._pid = uuid.uuid4().hex[:12], os.getpid()
        self._rank = ""
        self._slot = run_record.Slot(settings.namespace, settings.ttl)
        self._record_store = record_store.RecordStore(settings, open_store)
        self._lock = threading.Lock()
        self._written = 0  # This is the log's revision.
        self._written_at = self._active_at = -QUIET_SECONDS
        self._timer: threading.Thread | None = None
        self._closed, self._wake = threading.Event(), threading.Event()
        self._finalizer: multiprocessing.util.Finalize | None = None
        log.phases.on_idle = self._on_idle

    def publish(self) -> None:
        with self._lock, _never_failing():
            if not self._has_news():
                return
            self._written, self._written_at = self._revision(), time.monotonic()
            record = self._record()
            if not self._settings.read_only:
                write = MetadataWrite(
                    lambda store: self._slot.write(store, record), _TYPICAL_BYTES, deferrable=True
                )
                self._tiers.submit(write)
                self._stats.send_counters()
            if self._settings.reports_to_a_store:
                self._record_store.write(record)
            elif self._settings.report:
                gate = {"on": self._settings.require_warm, "failures": self._log.gate_failures}
                record_files.write(self._settings.report, {**record, "gate": gate})

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        if self._finalizer:
            self._finalizer.cancel()
        self.publish()

    def _has_news(self) -> bool:
        is_wanted = self._settings.report or not self._settings.read_only
        # A compile worker is a part of its parent's run, and a fork has a publisher of its own.
        is_ours = not self._tiers.parent and os.getpid() == self._pid
        return bool(is_wanted) and is_ours and self._revision() != self._written

    def _revision(self) -> int:
        return self._log.revision + len(self._log.gate_failures)

    def _on_idle(self) -> None:
        self._log.end_work()
        self._active_at = time.monotonic()
        if self._has_news() and not self._closed.is_set():
            with _never_failing():
                self._schedule()

    def _schedule(self) -> None:
        self._rank = self._rank or _rank()
        if self._tiers.may_end_abruptly:
            # multiprocessing runs this as its child ends, which `atexit` does not.
            self._finalizer = self._finalizer or multiprocessing.util.Finalize(
                None, self._publish_and_wait, exitpriority=0
            )
            if self._active_at - self._written_at > QUIET_SECONDS:
                self._publish_and_wait()
                return
        self._wake.set()
        if self._timer is None:
            self._timer = threading.Thread(
                target=self._when_quiet, name="cachekit-run", daemon=True
            )
            self._timer.start()

    def _publish_and_wait(self) -> None:
        if self._has_news():
            self.publish()
            self._tiers.drain()

    def _when_quiet(self) -> None:
        while self._wake.wait() and not self._closed.wait(QUIET_SECONDS / 3):
            if not self._log.phases.is_busy and time.monotonic() - self._active_at > QUIET_SECONDS:
                self._wake.clear()
                self.publish()

    def _record(self) -> Record:
        record: Record = run_record.conformed(
            {
                **self._log.figures(),
                "id": self._id,
                "time": self._log.started,
                "host": socket.gethostname(),
                "pid": self._pid,
                "rank": self._rank or _rank(),
                "program": header.program(),
                "labels": dict(self._settings.labels),
                "versions": header.versions(),
                "costliest_misses": list(map(self._record_of, self._log.costliest(_MISSES))),
                "not_cached": list(map(vars, self._log.not_cached())),
                "findings": list(self._log.findings),
            }
        )
        return record

    def _record_of(self, miss: CostedMiss) -> Record:
        found = miss.explanation = miss.explanation or self._explain(miss)
        key = Key.parse(miss.record.key)
        return {
            **vars(miss.record),
            "kind": key.kind if key else "",
            "seconds": miss.seconds or 0.0,
            "nearest": found.nearest or "",
            "causes": found.causes()[:_CAUSES],
            "differences": list(map(dataclasses.asdict, found.differences[:_CAUSES])),
        }

    def _explain(self, miss: CostedMiss) -> Explanation:
        """Nothing that goes wrong here is a fault of the job's lookups."""
        settings = self._settings
        with contextlib.suppress(Exception):
            if miss.record.inputs and (store := self._tiers.remote.for_background()):
                return call_within(
                    settings.timeout + store.latency_seconds,
                    lambda progress: explanation.explain(
                        store, miss.record, settings.max_entry_size, progress
                    ),
                )
        return Explanation(dataclasses.replace(miss.record, family=""))


@contextlib.contextmanager
def _never_failing() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - it costs the record, never the job
        warn_once("run", f"could not record this run: {error_text(error)}.")


def _rank() -> str:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return str(distributed.get_rank())
    return os.environ.get("RANK", "")
