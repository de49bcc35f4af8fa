"""Choosing entries and removing them. Jobs may run meanwhile: a vanished key is only a miss."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import unquote

from cachekit.admin.listing import Row
from cachekit.admin.target import Progress, Target, batches, no_progress
from cachekit.format import hints
from cachekit.format.key import Key
from cachekit.storage import revocation

Label = tuple[str, str]


@dataclass
class Plan:
    """What an eviction would do."""

    evict: list[Row] = field(default_factory=list)
    # Entries that others use too, with the labels to take off them.
    unlabel: list[tuple[Row, list[Label]]] = field(default_factory=list)
    revokes: bool = False  # Machines must also stop using their own copies.
    # Keys that the user named and the store lacks. They are revoked for the disks that hold them.
    absent: list[Key] = field(default_factory=list)
    is_all: bool = False  # With `--all`, the revocation covers every entry of the namespace.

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


def sparing_never(target: Target, rows: Iterable[Row], spared: list[Row]) -> Iterator[Row]:
    """Set aside what is kept for ever. A read-only fleet records no use, and may be using it."""
    for batch in batches(rows):
        lifetimes = target.store.lifetimes([row.key for row in batch])
        spared += (row for row, life in zip(batch, lifetimes, strict=True) if life == math.inf)
        yield from (row for row, life in zip(batch, lifetimes, strict=True) if life != math.inf)


def carry_out(target: Target, chosen: Plan, progress: Progress = no_progress) -> None:
    target.require_writable()
    with contextlib.ExitStack() as stack:
        for namespace, keys in _to_revoke(target, chosen).items():
            stack.enter_context(revocation.revoking(target.store, namespace, keys))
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


def _to_revoke(target: Target, chosen: Plan) -> Mapping[str, list[Key] | None]:
    if chosen.is_all:  # A disk may also hold what the store has lost.
        found = (unquote(name.split(":")[2], errors="surrogateescape") for name in target.names())
        return dict.fromkeys([target.settings.namespace, *(found if target.all_namespaces else ())])
    by_namespace: dict[str, list[Key]] = {}
    for key in filter(None, [*(Key.parse(row.key) for row in chosen.evict), *chosen.absent]):
        by_namespace.setdefault(key.namespace, []).append(key)
    return by_namespace if chosen.revokes else {}


def drop_empty_manifests(target: Target) -> None:
    """There is one for each command line, and nothing else would remove those that never expire."""
    store, is_there = target.store, dict[str, bool]()
    manifests = [name for name in target.names() if hints.purpose_of(name) == "needs"]
    for names in batches(manifests, 32):
        listed = {
            name: [str(hints.subject_of(name, member)) for member in members]
            for name, members in zip(
                names, store.members(names, hints.MAX_MANIFEST_MEMBERS), strict=True
            )
        }
        new = list({key for keys in listed.values() for key in keys} - {"None", *is_there})
        unlisted = [key for key, facts in zip(new, store.listed(new), strict=True) if not facts]
        is_there |= dict.fromkeys(new, True)
        is_there |= dict(zip(unlisted, map(bool, store.peek(unlisted, 1)), strict=True))
        store.delete([name for name, keys in listed.items() if not any(map(is_there.get, keys))])


def remove(target: Target, names: Sequence[str]) -> None:
    """The hints first: a job that stores the entry again meanwhile then still lists it."""
    keys = [key for key in map(Key.parse, names) if key]
    target.store.remove_members(hints.listings(keys))
    manifests = {key.manifest for key in keys if key.variant}
    target.store.delete([*(key.hint("use") for key in keys), *manifests, *names])
