"""The unsigned records beside the entries. Each is safe to lose or to forge.

hint:variants:KIND:DIGEST   set     the suffixes of a graph's guard variants
hint:use:KIND:DIGEST        set     "used", and one member for each label; their times
hint:needs:KIND:DIGEST      set     a manifest: the entries used along with a graph
hint:needs:program:DIGEST   set     a manifest: the entries that a program uses
hint:needs:after:DIGEST     set     a manifest: the entries that were last used after a graph
hint:lease:KIND:DIGEST      lease   who is compiling this graph
hint:family:KIND:DIGEST     set     recent entries of graphs with the same operators
hint:recent:KIND            set     recent entries of this kind
hint:misses                 set     the names of recent miss records
hint:miss:NAME              value   one miss record
hint:run:SLOT               value   the record of one process's run
hint:counters               counts  the fleet's hits, misses and time saved
hint:revoked                set     the entries of which no machine may use its own copy, or "all"
"""

from collections.abc import Iterable, Mapping
from urllib.parse import unquote

from cachekit.format.key import Key, escape, prefix

# This bounds a set of variants or of related entries, and so the guard variants of one graph.
MAX_MEMBERS = 32
# Each label keeps so many values, whatever the others have. The whole set has room for them all.
MAX_LABEL_VALUES, MAX_USES = 256, 1 << 15
MAX_MANIFEST_MEMBERS = 4096
USED = "used"
_LABEL = "label:"


def name(namespace: str, *parts: str) -> str:
    return ":".join([prefix(namespace), "hint", *parts])


def label_member(label: str, value: str) -> str:
    return f"{_LABEL}{escape(label)}:{escape(value)}"


def use_members(labels: Mapping[str, str]) -> list[str]:
    return [USED, *(label_member(*pair) for pair in labels.items())]


def labels_in(members: Iterable[str]) -> list[tuple[str, str]]:
    pairs = (
        member[len(_LABEL) :].partition(":") for member in members if member.startswith(_LABEL)
    )
    return sorted((unquote(label), unquote(value)) for label, _, value in pairs)


def surplus_labels(use: Mapping[str, float]) -> list[str]:
    """The oldest values of each label that has too many."""
    by_label: dict[str, list[str]] = {}
    for member in sorted(use, key=use.__getitem__, reverse=True):
        by_label.setdefault(member.rpartition(":")[0], []).append(member)
    return [member for members in by_label.values() for member in members[MAX_LABEL_VALUES:]]


def read_ahead(key: Key) -> str:
    return name(key.namespace, "needs", "after", key.digest)


def manifest_member(key: Key) -> str:
    return f"{key.kind}:{key.tail}"


def manifest_key(namespace: str, member: str) -> Key | None:
    return Key.parse(f"{prefix(namespace)}:{member}")


def listings(keys: Iterable[Key]) -> dict[str, list[str]]:
    """The sets that name these entries, so that they can be found without a scan."""
    sets: dict[str, list[str]] = {}
    for key in keys:
        if key.variant:
            sets.setdefault(key.index, []).append(key.variant)
        for relatives in related(key) if key.family else ():
            sets.setdefault(relatives, []).append(key.tail)
    return sets


def related(key: Key) -> list[str]:
    """The sets in which to look for an entry like this one, the closer first."""
    return [
        name(key.namespace, "family", key.kind, key.family),
        name(key.namespace, "recent", key.kind),
    ]


def purpose_of(hint: str) -> str | None:
    parts = hint.split(":")
    return parts[4] if len(parts) > 4 and parts[3] == "hint" else None


def subject_of(hint: str, member: str = "") -> Key | None:
    """The entry that a `use` hint is about, or that a member of a set of entries names."""
    *start, _, purpose, kind, tail = [*hint.split(":"), "", ""][:7]
    if purpose == "needs":
        return Key.parse(":".join([*start, member]))
    tail = {"use": tail, "variants": f"{tail}.{member}"}.get(purpose, member)
    return Key.parse(":".join([*start, kind, tail]))
