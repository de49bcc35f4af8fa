"""Why a lookup missed: the record of a miss, and what sets it apart from the nearest entry."""

import json
import re
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cachekit.api.store import Store
from cachekit.errors import EntryError
from cachekit.format import entry, header, hints
from cachekit.format.entry import Entry
from cachekit.format.key import Key
from cachekit.util.reasons import MEANING, Miss

INPUTS_FILE = "inputs.json"  # This file of a graph's entry lists what went into its key.
_RECORD_FILE = "miss.json"
_RECORD_LIMIT = 10**6
_RECORD_SECONDS = 7 * 86400
_CANDIDATES = 8
_UNSET = "(unset)"
_WORD_LISTS = ("cpu_flags", "operators", "constants", "modules")
_DIGEST = re.compile(rf"[0-9a-f]{{12,}}|{re.escape(_UNSET)}")
KEY_PART = "the key's part "  # Such an input is a digest of one part of the key.
# Older entries do not record these inputs, so their absence is no difference.
_RECORDED_LATER = ("operators", "constants", "argument ", "sizes of ", "modules", KEY_PART)


@dataclass(frozen=True)
class MissRecord:
    """One miss, with what went into its key."""

    key: str
    name: str
    family: str
    reason: str
    detail: str
    inputs: dict[str, str] = field(default_factory=dict)
    time: float = field(default_factory=time.time)
    program: str = field(default_factory=header.program)
    process: str = field(default_factory=header.process)


@dataclass(frozen=True)
class Difference:
    """One part of a key that differs between two entries."""

    name: str
    old: str
    new: str

    def __str__(self) -> str:
        old, new = set(self.old.split()), set(self.new.split())
        if self.name == "flags" and old != new:  # These begin with a dash of their own.
            gone, added = (" ".join(sorted(it)) or "none" for it in (old - new, new - old))
            return f"flags: {gone} -> {added}"
        if self.name in _WORD_LISTS and _UNSET not in (self.old, self.new):
            changes = [f"-{word}" for word in sorted(old - new)]
            return f"{self.name}: {' '.join(changes + [f'+{w}' for w in sorted(new - old)])}"
        if _DIGEST.fullmatch(self.old) and _DIGEST.fullmatch(self.new):
            verb = (
                "is new" if self.old == _UNSET else "is gone" if self.new == _UNSET else "differs"
            )
            return f"{self.name} {verb}"
        return f"{self.name}: {self.old} -> {self.new}"


@dataclass(frozen=True)
class Explanation:
    """A miss, and how it differs from the nearest stored entry."""

    miss: MissRecord
    nearest: str | None = None
    differences: list[Difference] = field(default_factory=list)
    recorded_causes: list[str] = field(default_factory=list)  # These come from a run's record.

    def causes(self) -> list[str]:
        if self.recorded_causes:
            return self.recorded_causes
        if self.differences:
            return [str(difference) for difference in self.differences]
        miss = self.miss
        if self.nearest:
            return [f"nothing that is recorded differs from {self.nearest}"]
        if miss.reason == Miss.ABSENT.value and not miss.family:  # It has not been compared.
            return ["nothing is stored under its key"]
        meaning = MEANING.get(miss.reason, miss.reason)
        if miss.reason == Miss.CHANGED.value and miss.detail:
            return [f"{miss.detail} has {meaning}"]
        return [f"{meaning}: {miss.detail}" if miss.detail else meaning]


def encode_record(record: MissRecord, name: str) -> bytes:
    """Encode a record as an unsigned entry, so that the same careful decoder reads it."""
    files = {_RECORD_FILE: json.dumps(vars(record)).encode()}
    return entry.encode(header.make_header(name, "miss", record.name), files, None, _RECORD_LIMIT)


def write_record(namespace: str, record: MissRecord, ttl: int | None) -> Callable[[Store], None]:
    identity = uuid.uuid4().hex[:16]
    name, index = hints.name(namespace, "miss", identity), hints.name(namespace, "misses")
    blob = encode_record(record, name)

    def write(store: Store) -> None:
        store.put(name, blob, min(ttl or _RECORD_SECONDS, _RECORD_SECONDS))
        (before,) = store.members([index], hints.MAX_MEMBERS)
        store.add_members({index: [identity]}, hints.MAX_MEMBERS, ttl)
        dropped = [old for old in list(before)[hints.MAX_MEMBERS - 1 :] if old.isalnum()]
        store.delete([hints.name(namespace, "miss", old[:16]) for old in dropped])

    return write


def recent_records(store: Store, namespace: str) -> list[MissRecord]:
    (identities,) = store.members([hints.name(namespace, "misses")], hints.MAX_MEMBERS)
    names = [
        hints.name(namespace, "miss", i[:16]) for i in identities if i.isascii() and i.isalnum()
    ]
    records = []
    for name, blob in zip(names, store.get(names, _RECORD_LIMIT, lambda: None), strict=True):
        try:
            fields = json.loads(
                entry.decode(blob or b"", name, None, _RECORD_LIMIT).files[_RECORD_FILE]
            )
            checked: dict[str, Any] = {
                part: str(fields[part]) for part in ("key", "name", "family", "reason", "detail")
            }
            checked.update({part: str(fields.get(part, "")) for part in ("program", "process")})
            checked.update(inputs=as_texts(fields["inputs"]), time=float(fields["time"]))
            records.append(MissRecord(**checked))
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            continue  # The record has expired, or is damaged or forged.
    return records


def inputs_of(found: Entry) -> dict[str, str]:
    try:
        inputs = as_texts(json.loads(found.files.get(INPUTS_FILE, b"{}")))
    except (ValueError, RecursionError):
        inputs = {}
    return as_texts(found.header.get("facts")) | inputs


def compare(old: Mapping[str, str], new: Mapping[str, str]) -> list[Difference]:
    is_recent = all(any(name.startswith(KEY_PART) for name in side) for side in (old, new))
    differences = [
        Difference(name, old.get(name, _UNSET), new.get(name, _UNSET))
        # Another torch changes many settings, and must not be lost among them.
        for name in sorted({*old, *new}, key=lambda name: ("config " in name, name))
        if old.get(name) != new.get(name) and (is_recent or not name.startswith(_RECORDED_LATER))
    ]
    # With another number of inputs, they no longer pair up.
    if any(change.name == "graph inputs" for change in differences):
        differences = [change for change in differences if not change.name.startswith("input ")]
    # The graph's code and the key's parts change with any other input, so they are named only when
    # nothing else differs.
    named = [c for c in differences if not c.name.startswith(("graph code", KEY_PART))]
    return named or [c for c in differences if c.name == "graph code"] or differences


def explain(
    store: Store, miss: MissRecord, limit: int, progress: Callable[[], None] = lambda: None
) -> Explanation:
    """Reads a few entries that the hints name, checked by their checksum, and unpickles none."""
    key = Key.parse(miss.key, family=miss.family)
    if miss.reason != Miss.ABSENT.value or key is None or not key.family:
        return Explanation(miss)
    same_operators, recent = store.members(hints.related(key), hints.MAX_MEMBERS)
    for tails in (same_operators, recent):
        # The entry that this very miss went on to store is left out.
        others = [
            sibling
            for sibling in map(key.sibling, tails)
            if sibling and sibling.digest != key.digest
        ]
        names = [str(other) for other in others[:_CANDIDATES]]
        candidates = []
        for name in names:
            progress()
            try:
                found = entry.decode(
                    store.get([name], limit, progress)[0] or b"", name, None, limit
                )
            except EntryError:
                continue
            created = found.header.get("created")
            is_related = tails is same_operators or _is_an_earlier_form(found.header, miss)
            if is_related and isinstance(created, float) and created <= miss.time:
                candidates.append(Explanation(miss, name, compare(inputs_of(found), miss.inputs)))
        if candidates:
            return min(candidates, key=lambda candidate: len(candidate.differences))
    return Explanation(miss)


def _is_an_earlier_form(stored: Mapping[str, Any], miss: MissRecord) -> bool:
    """Many programs have a `Net.forward`, and one function may have several graphs in one run."""
    is_same = (stored.get("name"), stored.get("program")) == (miss.name, miss.program)
    return is_same and stored.get("process") != miss.process


def as_texts(mapping: Any) -> dict[str, str]:
    return {str(k): str(v) for k, v in mapping.items()} if isinstance(mapping, dict) else {}
