"""Choosing entries and removing them. Jobs may run meanwhile: a vanished key is only a miss."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from cachekit.admin.listing import Row
from cachekit.admin.target import Progress, Target, batches, no_progress
from cachekit.format import hints
from cachekit.format.key import Key

Label = tuple[str, str]


@dataclass
class Plan:
    """What an eviction would do."""

    evict: list[Row] = field(default_factory=list)
    # Entries that others use too, with the labels to take off them.
    unlabel: list[tuple[Row, list[Label]]] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(row.size for row in self.evict)


def plan(rows: Iterable[Row], labels: Sequence[Label] = (), down_to: int | None = None) -> Plan:
    """`rows` were selected by `labels`. With `down_to`, the most valuable that fit it are kept."""
    if down_to is not None:
        rows = _beyond(rows, down_to)
    result = Plan()
    for row in rows:
        others = {name for name, value in row.labels if (name, value) not in labels}
        if shared := [label for label in labels if label[0] in others]:
            result.unlabel.append((row, shared))
        else:
            result.evict.append(row)
    return result


def _beyond(rows: Iterable[Row], size: int) -> list[Row]:
    now = time.time()

    def worth(row: Row) -> float:
        """Compile seconds saved for each byte, halved after a day unused, a third after two."""
        idle_days = max(0.0, now - (row.last_used or 0)) / 86400
        return ((row.compile_seconds or 0) + 0.01) / max(row.size, 1) / (1 + idle_days)

    ranked = sorted(rows, key=worth, reverse=True)
    for position, row in enumerate(ranked):
        size -= row.size
        if size < 0:
            return ranked[position:]
    return []


def carry_out(target: Target, chosen: Plan, progress: Progress = no_progress) -> None:
    target.require_writable()
    for batch in batches(chosen.evict):
        remove(target, [row.key for row in batch])
        progress(len(batch))
    for shared in batches(chosen.unlabel):
        removals = {
            key.hint("use"): [hints.label_member(*label) for label in labels]
            for row, labels in shared
            if (key := Key.parse(row.key))
        }
        target.store.remove_members(removals)
        progress(len(shared))


def remove(target: Target, names: Sequence[str]) -> None:
    """The hints first: a job that stores the entry again meanwhile then still lists it."""
    keys = [key for key in map(Key.parse, names) if key]
    target.store.remove_members(hints.listings(keys))
    manifests = {key.manifest for key in keys if key.variant}
    target.store.delete([*(key.hint("use") for key in keys), *manifests, *names])
