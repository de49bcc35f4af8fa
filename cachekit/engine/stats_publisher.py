"""What this process tells the store's operators: its counters, and why it missed."""

import contextlib
import threading
from dataclasses import replace
from typing import Any

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.errors import StoreError
from cachekit.format import hints
from cachekit.reporting import explanation
from cachekit.reporting.counters import Counters
from cachekit.reporting.explanation import Explanation, MissRecord
from cachekit.storage.tiers import Tiers
from cachekit.storage.writer import MetadataWrite
from cachekit.util.messages import say
from cachekit.util.reasons import Miss

_CAUSES_SHOWN = 6
_TYPICAL_RECORD_BYTES = 20_000


class StatsPublisher:
    """Writes this process's counters and the records of its misses to the store."""

    def __init__(self, tiers: Tiers, counters: Counters, settings: Settings) -> None:
        self._tiers, self._counters, self._settings = tiers, counters, settings
        self._sent = _flatten(counters.snapshot())
        self._queued = threading.Lock()

    def send_counters(self) -> None:
        """Queue what has been counted since the last write, unless a write is still queued."""
        settings = self._settings
        if settings.read_only or not self._queued.acquire(blocking=False):
            return
        started = threading.Event()

        def start() -> None:
            if not started.is_set():
                started.set()
                self._queued.release()

        def write(store: Store) -> None:
            start()
            now = _flatten(self._counters.snapshot())
            more = {name: n - self._sent.get(name, 0) for name, n in now.items()}
            if more := {name: amount for name, amount in more.items() if amount}:
                store.add_counts(hints.name(settings.namespace, "counters"), more, settings.ttl)
            self._sent = now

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


def _flatten(counters: dict[str, Any]) -> dict[str, float]:
    flat = {name: counters[name] for name in ("seconds_saved", "bytes_loaded", "audit_findings")}
    for kind, of_kind in counters["kinds"].items():
        flat[f"hits:{kind}"] = of_kind["hits"]
        flat |= {f"misses:{kind}:{why}": n for why, n in of_kind["miss_reasons"].items()}
    return flat
