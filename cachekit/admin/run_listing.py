"""The records that processes have left of their runs, and what they add up to."""

import time
from collections import Counter
from collections.abc import Iterable

from cachekit.admin.listing import Selection
from cachekit.admin.target import NotFound, Target, batches, unique
from cachekit.format.key import STORABLE
from cachekit.reporting import run_record
from cachekit.reporting.explanation import Difference, Explanation, MissRecord
from cachekit.reporting.run_record import Record


def matching(target: Target, selection: Selection) -> list[Record]:
    """The runs with all of the selection's labels that started within its time, latest first."""
    names = target.store.scan(run_record.prefix(target.settings.namespace))
    slots = unique(name for name in names if STORABLE.fullmatch(name))
    found = (run for batch in batches(slots) for _, run in run_record.read(target.store, batch))
    earliest = 0.0 if selection.since is None else time.time() - selection.since
    fitting = (
        run
        for run in found
        if run["time"] >= earliest and set(selection.labels) <= run["labels"].items()
    )
    return sorted(fitting, key=lambda run: -run["time"])


def resolve(target: Target, typed: str) -> Record:
    start = typed.strip().lower()
    found = [run for run in matching(target, Selection()) if start and run["id"].startswith(start)]
    if not found:
        raise NotFound(f"no run in {target.location} has an id like {typed!r}")
    if len(found) > 1:
        raise NotFound(f"{typed!r} fits more than one run, such as {found[0]['id']}")
    return found[0]


def labels_of(run: Record) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted(run["labels"].items()))


def as_counts(runs: Iterable[Record]) -> dict[str, float]:
    """Their sums, under the names that the fleet's counters have."""
    counts = Counter[str]()
    for run in runs:
        counts.update(seconds_saved=run["seconds"]["saved"], bytes_loaded=run["bytes_loaded"])
        counts.update(audit_findings=run["audit_findings"])
        for kind, of_kind in run["kinds"].items():
            counts[f"hits:{kind}"] += of_kind["hits"]
            counts.update({f"misses:{kind}:{why}": n for why, n in of_kind["miss_reasons"].items()})
    return dict(counts)


def explanations(runs: Iterable[Record]) -> list[Explanation]:
    """The misses that the runs have listed: the latest run's first, and of those the costliest."""
    return [
        Explanation(
            MissRecord(
                miss["key"], miss["name"], "", miss["reason"], miss["detail"], {}, miss["time"]
            ),
            miss["nearest"] or None,
            [Difference(**difference) for difference in miss["differences"]],
            miss["causes"],
        )
        for run in runs
        for miss in run["costliest_misses"]
    ]
