"""The records that processes have left of their runs, in stores and in files."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cachekit.admin.listing import Selection
from cachekit.admin.target import NotFound, Target, batches, unique
from cachekit.format.key import STORABLE
from cachekit.reporting import record_files, run_record
from cachekit.reporting.explanation import Difference, Explanation, MissRecord
from cachekit.reporting.run_record import Record
from cachekit.util.messages import say


@dataclass(frozen=True)
class History:
    """The places where runs are on record: the store of the entries, other stores, and files."""

    target: Target | None
    others: Sequence[Target] = ()
    files: Sequence[str] = ()

    @property
    def location(self) -> str:
        return ", ".join([*(store.location for store in self._stores), *self.files])

    @property
    def _stores(self) -> list[Target]:
        return [*filter(None, [self.target]), *self.others]

    def matching(self, selection: Selection) -> list[Record]:
        """The runs with all of the selection's labels that started in its time, latest first."""
        places = (*map(_in_store, self._stores), *map(_in_files, self.files))
        found = {run["id"]: run for place in places for run in place}
        earliest = 0.0 if selection.since is None else time.time() - selection.since
        fitting = (
            run
            for run in found.values()
            if run["time"] >= earliest and set(selection.labels) <= run["labels"].items()
        )
        return sorted(fitting, key=lambda run: -run["time"])

    def unless_counted(self, selection: Selection) -> list[Record] | None:
        """A store's counters serve in place of its runs, but have no labels, times or files."""
        return self.matching(selection) if selection.narrows or self.others or self.files else None

    def resolve(self, typed: str) -> Record:
        start = typed.strip().lower()
        found = [run for run in self.matching(Selection()) if start and run["id"].startswith(start)]
        if not found:
            raise NotFound(f"no run in {self.location} has an id like {typed!r}")
        if len(found) > 1:
            raise NotFound(f"{typed!r} fits more than one run, such as {found[0]['id']}")
        return found[0]


def _in_store(target: Target) -> Iterator[Record]:
    names = target.store.scan(run_record.prefix(target.settings.namespace))
    for batch in batches(unique(name for name in names if STORABLE.fullmatch(name))):
        yield from (run for _, run in run_record.read(target.store, batch))


def _in_files(pattern: str) -> list[Record]:
    """One damaged file is named, and does not hide the rest of a fleet."""
    runs = []
    for path in record_files.matching(pattern):
        try:
            runs.append(run_record.parse(Path(path).read_bytes()))
        except (OSError, ValueError) as error:
            say(f"{path} is left out, since it is not the record of a run: {error}.")
    if not runs:
        raise NotFound(f"{pattern} holds no record of a run")
    return runs


def labels_of(run: Record) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted(run["labels"].items()))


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
