"""What a store holds and what the fleet has got from it, as data and for Prometheus."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from cachekit.admin import run_listing
from cachekit.admin.listing import Selection, sketches
from cachekit.admin.target import Progress, Target, no_progress
from cachekit.format import hints
from cachekit.util.messages import as_text

Samples = list[tuple[dict[str, str], float]]


def summarise(
    target: Target, progress: Progress = no_progress, selection: Selection | None = None
) -> dict[str, Any]:
    """The fleet's counters have no labels or times, so a selection is summed from its runs."""
    selection = selection or Selection()
    if selection.narrows:
        counts = run_listing.as_counts(run_listing.matching(target, selection))
    else:
        counts = target.store.counts(hints.name(target.settings.namespace, "counters"))
    total = {"entries": 0, "size": 0}
    kinds: dict[str, dict[str, int]] = {}
    labels: dict[str, dict[str, int]] = {}
    for row in sketches(target, selection, progress):
        groups = [total, kinds.setdefault(row.kind, dict.fromkeys(total, 0))]
        groups += [
            labels.setdefault("=".join(pair), dict.fromkeys(total, 0)) for pair in row.labels
        ]
        for group in groups:
            group["entries"] += 1
            group["size"] += row.size
    return {
        "namespace": target.settings.namespace,
        **total,
        "kinds": dict(sorted(kinds.items())),
        "labels": dict(sorted(labels.items())),
        **_fleet(counts),
    }


def _fleet(counts: Mapping[str, float]) -> dict[str, Any]:
    counts = {name: count for name, count in sorted(counts.items()) if math.isfinite(count)}
    hits, reasons = Counter[str](), Counter[str]()
    misses: dict[str, dict[str, int]] = {}
    for name, count in counts.items():
        counter, kind, reason = [*name.split(":"), "", ""][:3]
        if counter == "hits":
            hits[kind] += int(count)
        elif counter == "misses":
            misses.setdefault(kind, {})[reason] = int(count)
            reasons[reason] += int(count)
    return {
        "hits": sum(hits.values()),
        "misses": sum(reasons.values()),
        "miss_reasons": dict(reasons.most_common()),
        "hits_by_kind": dict(hits),
        "misses_by_kind": misses,
        "seconds_saved": counts.get("seconds_saved", 0.0),
        "bytes_loaded": int(counts.get("bytes_loaded", 0)),
        "audit_findings": int(counts.get("audit_findings", 0)),
    }


def as_prometheus(summary: Mapping[str, Any]) -> str:
    def by(group: str, label: str, field: str) -> Samples:
        return [({label: name}, numbers[field]) for name, numbers in summary[group].items()]

    hits = [({"kind": kind}, count) for kind, count in summary["hits_by_kind"].items()]
    misses = [
        ({"kind": kind, "reason": reason}, count)
        for kind, reasons in summary["misses_by_kind"].items()
        for reason, count in reasons.items()
    ]
    metrics: list[tuple[str, str, Samples]] = [
        ("entries", "Stored entries.", by("kinds", "kind", "entries")),
        ("stored_bytes", "Size of the stored entries.", by("kinds", "kind", "size")),
        ("label_entries", "Entries with a label.", by("labels", "label", "entries")),
        ("label_bytes", "Size of the entries with a label.", by("labels", "label", "size")),
        ("hits_total", "Hits of read-write jobs.", hits),
        ("misses_total", "Misses of read-write jobs.", misses),
        ("loaded_bytes_total", "Size of the entries that hit.", [({}, summary["bytes_loaded"])]),
        ("audit_findings_total", "Entries found wrong.", [({}, summary["audit_findings"])]),
        # This is a gauge, because the time that misses cost is subtracted from it.
        ("saved_seconds", "Compile time saved, net.", [({}, summary["seconds_saved"])]),
    ]
    return "".join(line for metric in metrics for line in _lines(summary["namespace"], *metric))


def _lines(namespace: str, name: str, meaning: str, samples: Samples) -> Iterator[str]:
    yield f"# HELP cachekit_{name} {meaning}\n"
    yield f"# TYPE cachekit_{name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for labels, value in samples:
        # The label is not called "namespace", which Prometheus on Kubernetes adds to every series.
        pairs = {"cache_namespace": namespace, **labels}.items()
        listed = ",".join(f'{label}="{_escape(text)}"' for label, text in pairs)
        yield f"cachekit_{name}{{{listed}}} {value}\n"


def _escape(text: str) -> str:
    return as_text(text).replace("\\", "\\\\").replace('"', '\\"')
