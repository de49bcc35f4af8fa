"""What this process tells the store's operators: its counters, and why it missed."""

import contextlib
import threading
from dataclasses import replace

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.errors import StoreError
from cachekit.reporting import explanation, fleet_counts
from cachekit.reporting.explanation import Explanation, MissRecord
from cachekit.reporting.run_log import RunLog
from cachekit.storage.tiers import Tiers
from cachekit.storage.writer import MetadataWrite
from cachekit.util.messages import say
from cachekit.util.reasons import Miss

_CAUSES_SHOWN = 6
_TYPICAL_RECORD_BYTES = 20_000


class StatsPublisher:
    """Writes this process's counters and the records of its misses to the store."""

    def __init__(self, tiers: Tiers, log: RunLog, settings: Settings) -> None:
        self._tiers, self._log, self._settings = tiers, log, settings
        self._tally = fleet_counts.Tally(settings)
        self._queued = threading.Lock()

    def send_counters(self) -> None:
        """Queue what has been counted since the last write, unless a write is still queued."""
        if self._settings.read_only or not self._queued.acquire(blocking=False):
            return
        started = threading.Event()

        def start() -> None:
            if not started.is_set():
                started.set()
                self._queued.release()

        def write(store: Store) -> None:
            start()
            counts = fleet_counts.of_run(self._log.figures())
            if self._tiers.parent:  # A compile worker is a part of its parent's run.
                del counts["runs"], counts["start_up_seconds"]
            self._tally.raise_to(store, counts)

        self._tiers.submit(MetadataWrite(write, on_done=start, deferrable=True))

    def record_miss(self, miss: MissRecord) -> None:
        settings = self._settings
        if settings.explain:
            say(f"{miss.name}: cache miss, {self.causes_in_a_line(miss)}")
        if not settings.read_only and miss.reason != Miss.STORE_UNAVAILABLE.value:
            write = explanation.write_record(settings.namespace, miss, settings.ttl)
            self._tiers.submit(MetadataWrite(write, _TYPICAL_RECORD_BYTES))

    def causes_in_a_line(self, miss: MissRecord) -> str:
        causes = self._explain(miss).causes()
        more = f"; and {len(causes) - _CAUSES_SHOWN} more" if causes[_CAUSES_SHOWN:] else ""
        return "; ".join(causes[:_CAUSES_SHOWN]) + more

    def _explain(self, miss: MissRecord) -> Explanation:
        limit = self._settings.max_entry_size
        with contextlib.suppress(StoreError):
            return self._tiers.remote.read(
                lambda store, progress: [explanation.explain(store, miss, limit, progress)]
            )[0]
        return Explanation(replace(miss, family=""))
