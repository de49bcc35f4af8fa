"""The counters that a fleet shares in a store. Each process adds its own figures to them."""

from collections.abc import Mapping
from typing import Any

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.format import hints
from cachekit.util.reasons import Miss

# These are the upper bounds of a histogram of the lookups that asked the store, in seconds.
LATENCY_BOUNDS = ("0.01", "0.05", "0.25", "1", "+Inf")


def name(namespace: str) -> str:
    return hints.name(namespace, "counters")


def of_run(run: Mapping[str, Any]) -> dict[str, float]:
    """The figures of a run's record, under the names of the counters."""
    counts = {
        "runs": 1,
        "start_up_seconds": run["seconds"]["start_up"],
        "seconds_saved": run["seconds"]["saved"],
        "audits": run["bypass_reasons"].get(Miss.AUDITED.value, 0),
        **{field: run[field] for field in ("bytes_loaded", "audit_findings", "lookup_seconds")},
        **{f"faults:{reason}": count for reason, count in run["fault_reasons"].items()},
        **{f"lookups:{bound}": count for bound, count in run["lookups"].items()},
    }
    for kind, of_kind in run["kinds"].items():
        counts[f"hits:{kind}"] = of_kind["hits"]
        counts |= {f"misses:{kind}:{why}": n for why, n in of_kind["miss_reasons"].items()}
    return counts


class Tally:
    """What this process has added to the counters of one store, so that nothing counts twice."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._added: Mapping[str, float] = {}

    def raise_to(self, store: Store, counts: Mapping[str, float]) -> None:
        more = {counter: n - self._added.get(counter, 0) for counter, n in counts.items()}
        if more := {counter: amount for counter, amount in more.items() if amount}:
            store.add_counts(name(self._settings.namespace), more, self._settings.ttl)
        self._added = counts
