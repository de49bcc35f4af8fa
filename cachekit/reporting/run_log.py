"""What one process has got from the cache, and what its misses have cost it."""

import dataclasses
import threading
import time
from collections import Counter
from typing import Any

from cachekit.api.events import Event
from cachekit.format.key import Key
from cachekit.reporting.counters import Counters, is_audit_finding
from cachekit.reporting.explanation import Explanation, MissRecord
from cachekit.reporting.fleet_counts import LATENCY_BOUNDS
from cachekit.reporting.phases import Phases

_MOST_MISSES = 64
_MOST_NOT_CACHED = _MOST_FINDINGS = 10
_SKIPS_ABOUT_THE_STORE = ("read_only", "store_unavailable", "exit_timeout", "queue_full")


@dataclasses.dataclass
class CostedMiss:
    """A miss, and the seconds that its work took."""

    record: MissRecord
    started: float
    seconds: float | None = None  # This is None until the work has ended.
    explanation: Explanation | None = None

    @property
    def name(self) -> str:
        return self.record.name.partition(" (")[0]


class RunLog:
    """Any thread may add to it."""

    def __init__(self) -> None:
        self.started = time.time()
        self.counters, self.phases = Counters(), Phases()
        self.revision = 0  # It is 0 until the cache has been used.
        # This is the time that hits have saved, less the cost of all lookups. Work that several
        # entries share is left out.
        self.seconds_spared = 0.0
        self.gate_failures: list[str] = []
        self.findings: list[str] = []  # These are the audit's.
        self._lock = threading.Lock()
        self._misses: dict[str, CostedMiss] = {}
        self._not_cached: dict[Event, None] = {}
        self._credited: dict[str, float] = {}
        self._lookups, self._lookup_seconds = Counter[str](), 0.0

    def figures(self) -> dict[str, Any]:
        """The numbers of this run's record."""
        counts, seconds = self.counters.snapshot(), self.phases.seconds()
        seconds |= {"start_up": sum(seconds.values()), "saved": counts["seconds_saved"]}
        with self._lock:
            latencies = {"lookups": dict(self._lookups), "lookup_seconds": self._lookup_seconds}
        return {**counts, **latencies, "seconds": seconds}

    def note_latency(self, seconds: float) -> None:
        """A lookup has waited so long for the store."""
        with self._lock:
            self._lookups[next(it for it in LATENCY_BOUNDS if seconds <= float(it))] += 1
            self._lookup_seconds += seconds

    def count(self, event: Event) -> None:
        self.counters.count(event)
        if event.type in ("miss", "bypass"):
            self.phases.note_miss()
        is_not_cached = (
            event.type in ("bypass", "skip") and event.reason not in _SKIPS_ABOUT_THE_STORE
        )
        with self._lock:
            self.revision += event.type not in ("fault", "upload") or is_audit_finding(event)
            if is_audit_finding(event) and len(self.findings) < _MOST_FINDINGS:
                self.findings.append(event.detail)
            if is_not_cached and len(self._not_cached) < _MOST_NOT_CACHED:
                self._not_cached[dataclasses.replace(event, key="")] = None
            if event.type == "miss" and event.key:
                if len(self._misses) >= _MOST_MISSES:
                    del self._misses[min(self._misses, key=self._rank_for_dropping)]
                record = MissRecord(event.key, event.name, "", event.reason, event.detail)
                self._misses[_without_variant(event.key)] = CostedMiss(record, time.monotonic())

    def add_details_of_miss(self, record: MissRecord) -> None:
        """Add what went into the key of a miss that has been counted."""
        if miss := self._misses.get(_without_variant(record.key)):
            miss.record = record

    def note_start(self, key: str, started: float) -> None:
        """A miss may be counted long after its lookup began."""
        if started and (miss := self._misses.get(_without_variant(key))):
            miss.started = started

    def miss_of(self, key: str) -> MissRecord | None:
        miss = self._misses.get(_without_variant(key))
        return miss.record if miss else None

    def note_cost(self, key: Key, seconds: float) -> None:
        if miss := self._misses.get(_without_variant(str(key))):
            # A graph's recorded time includes its kernels that were hits, so the cost of its miss
            # is capped at the time that has passed.
            since = time.monotonic() - miss.started
            miss.seconds = min(seconds, since) if miss.record.inputs else seconds

    def end_work(self) -> None:
        """A miss whose entry was not saved has cost all the time up to now."""
        with self._lock:
            for miss in self._misses.values():
                if miss.seconds is None:
                    miss.seconds = time.monotonic() - miss.started

    def costliest(self, count: int) -> list[CostedMiss]:
        """Leaves out a miss that only follows from an explained one, whose name it starts with."""
        with self._lock:
            misses = sorted(self._misses.values(), key=lambda miss: -(miss.seconds or 0))
        wholes = {it.name for it in misses if it.record.inputs}
        own = (it for it in misses if it.record.inputs or it.name not in wholes)
        return list(own)[:count]

    def not_cached(self) -> list[Event]:
        with self._lock:
            return list(self._not_cached)

    def credit(self, work: str, seconds: float) -> float:
        """Return what is new of `seconds`. A process would have done each piece of work once."""
        with self._lock:
            before = self._credited.get(work, 0.0)
            self._credited[work] = max(before, seconds)
        return max(0.0, seconds - before)

    def _rank_for_dropping(self, key: str) -> tuple[bool, float]:
        miss = self._misses[key]
        return bool(miss.record.inputs) and miss.seconds is None, miss.seconds or 0.0


def _without_variant(key: str) -> str:
    """A graph misses under its key, and is saved as a variant of it."""
    start, _, tail = key.rpartition(":")
    return f"{start}:{tail.partition('.')[0]}"
