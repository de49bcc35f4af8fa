"""What a store holds and what the fleet has got from it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from cachekit.admin.listing import Selection, sketches
from cachekit.admin.target import Progress, Target, no_progress
from cachekit.config.settings import Settings
from cachekit.reporting import fleet_counts
from cachekit.reporting.run_record import Record

_WHOLE_NUMBERS = ("runs", "bytes_loaded", "audits", "audit_findings")
_SECONDS = ("seconds_saved", "start_up_seconds", "lookup_seconds")


def summarise(
    target: Target | None,
    progress: Progress = no_progress,
    selection: Selection | None = None,
    runs: Iterable[Record] | None = None,
) -> dict[str, Any]:
    """What jobs have met is summed from `runs` if they are given, and else read from the store."""
    counts = Counter[str]()
    if target and runs is None:
        counts.update(target.store.counts(fleet_counts.name(target.settings.namespace)))
    for run in runs or ():
        counts.update(fleet_counts.of_run(run))
    total = {"entries": 0, "size": 0}
    kinds: dict[str, dict[str, int]] = {}
    labels: dict[str, dict[str, int]] = {}
    for row in sketches(target, selection or Selection(), progress) if target else ():
        groups = [total, kinds.setdefault(row.kind, dict.fromkeys(total, 0))]
        groups += [
            labels.setdefault("=".join(pair), dict.fromkeys(total, 0)) for pair in row.labels
        ]
        for group in groups:
            group["entries"] += 1
            group["size"] += row.size
    return {
        "namespace": target.settings.namespace if target else Settings.namespace,
        **total,
        "kinds": dict(sorted(kinds.items())),
        "labels": dict(sorted(labels.items())),
        **_fleet(counts),
    }


def _fleet(counts: Mapping[str, float]) -> dict[str, Any]:
    counts = {name: count for name, count in sorted(counts.items()) if math.isfinite(count)}
    hits, reasons, faults = Counter[str](), Counter[str](), Counter[str]()
    misses: dict[str, dict[str, int]] = {}
    for name, count in counts.items():
        counter, kind, reason = [*name.split(":"), "", ""][:3]
        if counter == "hits":
            hits[kind] += int(count)
        elif counter == "faults":
            faults[kind] += int(count)
        elif counter == "misses":
            misses.setdefault(kind, {})[reason] = int(count)
            reasons[reason] += int(count)
    return {
        "hits": sum(hits.values()),
        "misses": sum(reasons.values()),
        "miss_reasons": dict(reasons.most_common()),
        "hits_by_kind": dict(hits),
        "misses_by_kind": misses,
        "faults": sum(faults.values()),
        "fault_reasons": dict(faults.most_common()),
        "lookups": {it: int(counts.get(f"lookups:{it}", 0)) for it in fleet_counts.LATENCY_BOUNDS},
        **{name: int(counts.get(name, 0)) for name in _WHOLE_NUMBERS},
        **{name: counts.get(name, 0.0) for name in _SECONDS},
    }
