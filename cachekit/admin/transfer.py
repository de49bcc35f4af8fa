"""Copies entries to another store byte for byte, so that their seals and signatures still hold."""

import functools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from cachekit.admin.inspection import open_entry
from cachekit.admin.listing import Row
from cachekit.admin.target import Progress, Target, batches, no_progress
from cachekit.admin.verification import whole_values
from cachekit.api.store import Store
from cachekit.errors import EntryError, ValueTooLarge
from cachekit.format import hints
from cachekit.format.key import STORABLE, Key
from cachekit.storage import revocation

_UNTRUSTED = (
    "anyone may be able to write to the source, and it is not signed with this secret; to copy it "
    "anyway, set CACHEKIT_TRUST_NETWORK=1"
)


@dataclass
class Copied:
    """The result of a copy."""

    entries: int = 0
    size: int = 0
    left_out: dict[str, str] = field(default_factory=dict)  # This maps each key to the cause.


def copy(
    source: Target,
    destination: Target,
    rows: Iterable[Row],
    progress: Progress = no_progress,
    *,
    include_revoked: bool = False,
) -> Copied:
    destination.require_writable()
    store, copied, sizes = destination.store, Copied(), dict[str, int]()
    # In a store that jobs trust, what a stranger has put into the source would be run.
    takes_unsigned = source.settings.trust_network or source.store.restricts_writers()
    marks = functools.cache(functools.partial(_share_marks, source.store, store))
    for batch in batches(rows):
        labels = {row.key: row.labels for row in batch}
        lifetimes = dict(zip(labels, source.store.lifetimes(list(labels)), strict=True))
        uses_by_ttl: dict[int | None, dict[Key, list[str]]] = {}
        for key, blob in whole_values(source, [key for key in map(Key.parse, labels) if key]):
            name, ttl = str(key), _longer(lifetimes[str(key)], destination.settings.ttl)
            known = marks(key.namespace)
            try:
                opened = open_entry(source, key, blob)
                if opened.seal != "signed" and not takes_unsigned:
                    raise EntryError(_UNTRUSTED)
                if not include_revoked and _was_revoked(opened.entry.header, key, known):
                    if store.peek([name], 1)[0]:
                        # The destination has a newer entry under the revoked key, and keeps it.
                        continue
                    raise EntryError("the destination has revoked it; see --include-revoked")
                store.put(name, blob, ttl)
            except (EntryError, ValueTooLarge) as error:
                copied.left_out[name] = str(error)
                continue
            key = Key.parse(name, str(opened.entry.header.get("family"))) or key
            members = filter(STORABLE.fullmatch, (hints.label_member(*it) for it in labels[name]))
            uses_by_ttl.setdefault(ttl, {})[key] = [hints.USED, *members]
            sizes[name] = len(blob)
        for ttl, uses in uses_by_ttl.items():
            store.add_members(hints.listings(uses), hints.MAX_MEMBERS, ttl)
            store.add_members(
                {key.hint("use"): use for key, use in uses.items()}, hints.MAX_USES, ttl
            )
        progress(len(batch))
    # Each write may have made the destination drop an earlier one.
    for names in batches(sizes):
        for name, start in zip(names, store.peek(names, 1), strict=True):
            if start is None:
                copied.left_out[name] = "the destination has dropped it, to stay under its size cap"
            else:
                copied.entries, copied.size = copied.entries + 1, copied.size + sizes[name]
    return copied


def _share_marks(source: Store, destination: Store, namespace: str) -> revocation.Marks:
    """Carry the source's marks of revocation over. Return those that the destination had."""
    theirs, ours = revocation.read(source, namespace), revocation.read(destination, namespace)
    if lacking := [
        member for member in theirs if member not in ours and STORABLE.fullmatch(member)
    ]:
        revocation.mark(destination, namespace, lacking)
    return ours


def _was_revoked(header: Mapping[str, object], key: Key, marks: revocation.Marks) -> bool:
    revoked, created = marks.get(hints.manifest_member(key)), header.get("created")
    return revoked is not None and not (isinstance(created, float) and created > revoked)


def _longer(lifetime: float, ttl: int | None) -> int | None:
    return None if ttl is None or lifetime == math.inf else max(math.ceil(lifetime), ttl)
