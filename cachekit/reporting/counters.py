"""The counters behind `stats()` and the line at exit."""

import copy
import threading
from typing import Any

from cachekit.api.events import Event
from cachekit.util.messages import format_size

_TOTALS = {
    "hit": "hits",
    "miss": "misses",
    "bypass": "bypasses",
    "upload": "uploads",
    "skip": "skips",
    "fault": "faults",
}
_BYTES = {"hit": "bytes_loaded", "upload": "bytes_uploaded"}


def is_audit_finding(event: Event) -> bool:
    return event.type == "fault" and event.reason == "differs"


class Counters:
    """The totals of one process. Any thread may add to them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: dict[str, Any] = {
            **dict.fromkeys([*_TOTALS.values(), *_BYTES.values()], 0),
            "audit_findings": 0,
            "seconds_saved": 0.0,
            "miss_reasons": {},
            "bypass_reasons": {},
            "skip_reasons": {},
            "fault_reasons": {},
            "kinds": {},
        }

    def count(self, event: Event) -> None:
        with self._lock:
            _count_in(self._values, event)
            self._values["audit_findings"] += is_audit_finding(event)
            if event.type in _BYTES:
                self._values[_BYTES[event.type]] += event.size
            if event.type != "fault":
                counts = dict.fromkeys(("hits", "misses", "bypasses", "uploads", "skips"), 0)
                reasons: dict[str, Any] = {f"{of}_reasons": {} for of in ("miss", "bypass", "skip")}
                of_kind = self._values["kinds"].setdefault(event.kind, counts | reasons)
                _count_in(of_kind, event)

    def add_seconds_saved(self, seconds: float) -> None:
        with self._lock:
            self._values["seconds_saved"] += seconds

    def snapshot(self) -> dict[str, Any]:
        with self._lock:
            return copy.deepcopy(self._values)

    def summary(self) -> str | None:
        """The line printed at exit, or None if the cache was not used."""
        now = self.snapshot()
        if not (now["hits"] or now["misses"] or now["bypasses"] or now["uploads"]):
            return None
        misses = _counted(now["misses"], "miss", "misses")
        if set(now["miss_reasons"]) - {"absent"}:
            misses += f" ({_listed(now['miss_reasons'])})"
        parts = [
            _counted(now["hits"], "hit", "hits"),
            misses,
            f"{format_size(now['bytes_loaded'])} loaded",
            f"{format_size(now['bytes_uploaded'])} uploaded",
        ]
        if now["bypasses"]:
            parts.insert(2, f"{now['bypasses']} bypassed ({_listed(now['bypass_reasons'])})")
        if skips := {why: n for why, n in now["skip_reasons"].items() if why != "read_only"}:
            parts.append(f"{sum(skips.values())} not uploaded ({_listed(skips)})")
        saved = round(now["seconds_saved"], 1)
        parts.append(f"{abs(saved):.1f} s {'saved' if saved >= 0 else 'lost'}")
        return ", ".join(parts)


def _count_in(counters: dict[str, Any], event: Event) -> None:
    counters[_TOTALS[event.type]] += 1
    reasons = counters.get(f"{event.type}_reasons")
    if reasons is not None:
        reasons[event.reason] = reasons.get(event.reason, 0) + 1


def _counted(count: int, singular: str, many: str) -> str:
    return f"{count} {singular if count == 1 else many}"


def _listed(reasons: dict[str, int]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in sorted(reasons.items()))
