"""The figures of `cachekit stats` in Prometheus's text format."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from cachekit.reporting.fleet_counts import LATENCY_BOUNDS
from cachekit.util.messages import as_text
from cachekit.util.reasons import Miss

# Each sample has the suffix of its name, its labels and its value.
Samples = list[tuple[str, dict[str, str], float]]


def as_prometheus(summary: Mapping[str, Any]) -> str:
    def by(group: str, label: str, field: str) -> Samples:
        return [("", {label: name}, numbers[field]) for name, numbers in summary[group].items()]

    def total(field: str, suffix: str = "") -> Samples:
        return [(suffix, {}, summary[field])]

    hits: Samples = [("", {"kind": kind}, count) for kind, count in summary["hits_by_kind"].items()]
    misses: Samples = [
        ("", {"kind": kind, "reason": reason}, count)
        for kind, reasons in summary["misses_by_kind"].items()
        for reason, count in reasons.items()
    ]
    # `increase` cannot see the first count of a series, unless that series has been 0 before.
    usual = dict.fromkeys(("error", Miss.STORE_UNAVAILABLE.value, Miss.DAMAGED.value), 0)
    faults: Samples = [
        ("", {"reason": reason}, count)
        for reason, count in (usual | summary["fault_reasons"]).items()
    ]
    within = list(itertools.accumulate(summary["lookups"].values()))
    lookups: Samples = [
        *(("_bucket", {"le": bound}, n) for bound, n in zip(LATENCY_BOUNDS, within, strict=True)),
        *total("lookup_seconds", "_sum"),
        ("_count", {}, within[-1]),
    ]
    start_ups = total("start_up_seconds", "_sum") + total("runs", "_count")
    metrics: list[tuple[str, str, str, Samples]] = [
        ("entries", "gauge", "Stored entries.", by("kinds", "kind", "entries")),
        ("stored_bytes", "gauge", "Size of the stored entries.", by("kinds", "kind", "size")),
        ("label_entries", "gauge", "Entries with a label.", by("labels", "label", "entries")),
        (
            "label_bytes",
            "gauge",
            "Size of the entries with a label.",
            by("labels", "label", "size"),
        ),
        ("hits_total", "counter", "Hits of jobs.", hits),
        ("misses_total", "counter", "Misses of jobs.", misses),
        ("faults_total", "counter", "Faults of the cache that jobs have met.", faults),
        ("loaded_bytes_total", "counter", "Size of the entries that hit.", total("bytes_loaded")),
        ("audits_total", "counter", "Entries compared with a new compile.", total("audits")),
        ("audit_findings_total", "counter", "Entries found wrong.", total("audit_findings")),
        ("lookup_seconds", "histogram", "Time that a lookup waited for the store.", lookups),
        ("start_up_seconds", "summary", "Time of a run in the compiler and the cache.", start_ups),
        # This is a gauge, because the time that misses cost is subtracted from it.
        ("saved_seconds", "gauge", "Compile time saved, net.", total("seconds_saved")),
    ]
    return "".join(line for metric in metrics for line in _lines(summary["namespace"], *metric))


def _lines(namespace: str, name: str, kind: str, meaning: str, samples: Samples) -> Iterator[str]:
    yield f"# HELP cachekit_{name} {meaning}\n"
    yield f"# TYPE cachekit_{name} {kind}\n"
    for suffix, labels, value in samples:
        # The label is not called "namespace", which Prometheus on Kubernetes adds to every series.
        pairs = {"cache_namespace": namespace, **labels}.items()
        listed = ",".join(f'{label}="{_escape(text)}"' for label, text in pairs)
        yield f"cachekit_{name}{suffix}{{{listed}}} {value}\n"


def _escape(text: str) -> str:
    return as_text(text).replace("\\", "\\\\").replace('"', '\\"')
