"""What this process tells the store's operators: its counters, and why it missed."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING, Any

from cachekit import explanation, hints
from cachekit.errors import StoreError
from cachekit.explanation import Explanation, MissRecord
from cachekit.messages import say
from cachekit.reasons import Miss
from cachekit.store import Store
from cachekit.writer import Note

if TYPE_CHECKING:
    from cachekit.cache import Cache

_CAUSES_SHOWN = 6
_TYPICAL_RECORD_BYTES = 20_000


class FleetReport:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._sent = _flatten(cache.counters.snapshot())
        self._queued = threading.Lock()

    def send_counters(self) -> None:
        """What has been counted since the last time. Calls merge while one is waiting its turn."""
        settings = self._cache.settings
        if settings.read_only or not self._queued.acquire(blocking=False):
            return
        started = threading.Event()

        def start() -> None:
            if not started.is_set():
                started.set()
                self._queued.release()

        def write(store: Store) -> None:
            start()
            now = _flatten(self._cache.counters.snapshot())
            more = {name: n - self._sent.get(name, 0) for name, n in now.items()}
            if more := {name: amount for name, amount in more.items() if amount}:
                store.add_counts(hints.name(settings.namespace, "counters"), more, settings.ttl)
            self._sent = now

        self._cache.submit(Note(write, finally_=start))

    def record_miss(self, miss: MissRecord) -> None:
        settings = self._cache.settings
        if settings.explain:
            causes = self._explain(miss).causes()
            more = f"; and {len(causes) - _CAUSES_SHOWN} more" if causes[_CAUSES_SHOWN:] else ""
            say(f"{miss.name} missed: {'; '.join(causes[:_CAUSES_SHOWN])}{more}")
        if not settings.read_only and miss.reason != Miss.STORE_UNAVAILABLE.value:
            write = explanation.write_record(settings.namespace, miss, settings.ttl)
            self._cache.submit(Note(write, _TYPICAL_RECORD_BYTES))

    def _explain(self, miss: MissRecord) -> Explanation:
        limit = self._cache.settings.max_entry_size
        with contextlib.suppress(StoreError):
            return self._cache.remote.read(
                lambda store, progress: [explanation.explain(store, miss, limit, progress)]
            )[0]
        return Explanation(miss)


def _flatten(counters: dict[str, Any]) -> dict[str, float]:
    flat = {name: counters[name] for name in ("seconds_saved", "bytes_loaded")}
    for kind, of_kind in counters["kinds"].items():
        flat[f"hits:{kind}"] = of_kind["hits"]
        flat |= {f"misses:{kind}:{why}": n for why, n in of_kind["miss_reasons"].items()}
    return flat
