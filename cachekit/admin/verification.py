"""Checks every seal, and finds the hints whose entry is gone."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cachekit.admin import eviction
from cachekit.admin.inspection import open_entry
from cachekit.admin.target import Progress, Target, batches, no_progress
from cachekit.errors import EntryError
from cachekit.format import hints
from cachekit.format.key import Key
from cachekit.util.reasons import Miss

_BATCH_BYTES = 32 * 10**6
_SETS_OF_ENTRIES = ("variants", "family", "recent", "needs")
# An entry that fails for one of these reasons may be intact. It takes a newer cachekit, or a higher
# size limit, to tell.
_NOT_DAMAGE = (Miss.NEWER_FORMAT, Miss.TOO_LARGE)


@dataclass
class Findings:
    """The result of a verification."""

    states: Counter[str] = field(default_factory=Counter)
    damaged: dict[str, str] = field(default_factory=dict)  # This maps each key to its damage.
    orphaned_hints: int = 0


def whole_values(target: Target, keys: Sequence[Key]) -> Iterator[tuple[Key, bytes]]:
    """Each entry that is still there, fetched in groups of a bounded size."""
    limit = target.settings.max_entry_size
    groups: list[list[Key]] = [[]]
    weight = 0
    for key, start in zip(keys, target.store.peek([str(key) for key in keys], 1), strict=True):
        size = start[1] if start else 0
        if weight + size > _BATCH_BYTES:
            groups.append([])
            weight = 0
        groups[-1].append(key)
        weight += size
    for group in groups:
        blobs = target.store.get([str(key) for key in group], limit, lambda: None)
        yield from ((key, blob) for key, blob in zip(group, blobs, strict=True) if blob is not None)


def verify(target: Target, *, repair: bool, progress: Progress = no_progress) -> Findings:
    if repair:
        target.require_writable()
    findings = Findings()
    for names in batches(target.names()):
        for key, blob in whole_values(target, [key for key in map(Key.parse, names) if key]):
            state, problem = _check(target, key, blob)
            if problem:  # It may have been replaced while it was being read, so read it again.
                again = next(whole_values(target, [key]), None)
                state, problem = _check(target, *again) if again else ("", "")
            findings.states.update([state] if state else [])
            if problem:
                findings.damaged[str(key)] = problem
                if repair:
                    eviction.remove(target, [str(key)])
        findings.orphaned_hints += _orphans(target, names, repair)
        progress(len(names))
    return findings


def _check(target: Target, key: Key, blob: bytes) -> tuple[str, str]:
    try:
        return open_entry(target, key, blob).seal, ""
    except EntryError as error:
        if error.reason in _NOT_DAMAGE:
            return error.reason.value.replace("_", " "), ""
        return "damaged", str(error)


def _orphans(target: Target, names: list[str], repair: bool) -> int:
    """A writer stores an entry before its hints, so one without its entry is not just early."""
    store = target.store
    sets = [name for name in names if hints.purpose_of(name) in _SETS_OF_ENTRIES]
    # Each item has a hint, one of its members or None for the whole hint, and the entry that this
    # refers to.
    claims: list[tuple[str, str | None, Key | None]] = [
        (name, None, hints.subject_of(name)) for name in names if hints.purpose_of(name) == "use"
    ]
    for name, members in zip(sets, store.members(sets, 1 << 20), strict=True):
        claims += [(name, member, hints.subject_of(name, member)) for member in members]
    subjects = list({str(key) for _, _, key in claims if key})
    there = {name for name, start in zip(subjects, store.peek(subjects, 1), strict=True) if start}
    orphans = [(name, member) for name, member, key in claims if str(key) not in there]
    if repair:
        removals: dict[str, list[str]] = {}
        for name, member in orphans:
            removals.setdefault(name, []).extend([member] if member is not None else [])
        store.delete([name for name, members in removals.items() if not members])
        store.remove_members({name: members for name, members in removals.items() if members})
    return len(orphans)
