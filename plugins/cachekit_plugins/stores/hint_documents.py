"""Several sets of hints in one JSON document, for stores where each file or object has a cost."""

import json
import time
from collections.abc import Iterable, Mapping

from cachekit.provisional import hint_purpose

Members = dict[str, float]  # This maps each member to the time when it was added, or to a count.
Document = dict[str, Members]

LARGEST_BYTES = 8 << 20
_MOST_RELATED_SETS = 128
_RELATED = "related"


def parse(name: str, data: bytes | None) -> Document | None:
    """Return None for what is damaged. A document with only the set `name` is stored flat."""
    try:
        found = json.loads(b"{}" if data is None else data)
        sets = found if all(isinstance(value, dict) for value in found.values()) else {name: found}
        return {key: {m: float(n) for m, n in members.items()} for key, members in sets.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return None


def dump(name: str, document: Document) -> bytes | None:
    """Return None for a document with nothing left in it."""
    sets = {key: members for key, members in document.items() if members}
    content = sets[name] if list(sets) == [name] else sets
    return json.dumps(content, separators=(",", ":")).encode() if sets else None


def newest(members: Mapping[str, float], limit: int) -> Members:
    return dict(sorted(members.items(), key=lambda item: item[1], reverse=True)[:limit])


def add(document: Document, key: str, names: Iterable[str], limit: int, fresh: float) -> None:
    """Members that were added within the last `fresh` seconds stay, which spares a write."""
    now, members = time.time(), document.get(key, {})
    stale = [name for name in names if not now - fresh < members.get(name, 0) <= now]
    if stale:
        document[key] = newest(members | dict.fromkeys(stale, now), limit)


def remove(document: Document, key: str, names: Iterable[str]) -> None:
    for name in names:
        document.get(key, {}).pop(name, None)


def add_counts(document: Document, key: str, amounts: Mapping[str, float]) -> None:
    counts = document.setdefault(key, {})
    counts.update({name: counts.get(name, 0) + more for name, more in amounts.items()})


def related_document(key: str) -> str | None:
    """Name the one document for all of a kind's sets that `explain` searches, if `key` is one."""
    parts = key.split(":")
    if hint_purpose(key) not in ("family", "recent") or len(parts) < 6:
        return None
    return ":".join([*parts[:4], _RELATED, parts[5]])


def is_related_document(name: str) -> bool:
    return hint_purpose(name) == _RELATED


def drop_oldest_sets(document: Document) -> None:
    latest = {key: max(members.values(), default=0) for key, members in document.items()}
    for key in latest.keys() - newest(latest, _MOST_RELATED_SETS).keys():
        del document[key]
