"""Copies entries to another store byte for byte, so that their seals and signatures still hold."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cachekit.admin.inspection import open_entry
from cachekit.admin.listing import Row
from cachekit.admin.target import Progress, Target, batches, no_progress
from cachekit.admin.verification import whole_values
from cachekit.errors import EntryError
from cachekit.format import hints
from cachekit.format.key import STORABLE, Key


@dataclass
class Copied:
    """The result of a copy."""

    entries: int = 0
    size: int = 0
    left_out: dict[str, str] = field(default_factory=dict)  # This maps each key to the cause.


def copy(
    source: Target, destination: Target, rows: Iterable[Row], progress: Progress = no_progress
) -> Copied:
    destination.require_writable()
    store, ttl, copied = destination.store, destination.settings.ttl, Copied()
    sizes: dict[str, int] = {}
    for batch in batches(rows):
        labels = {row.key: row.labels for row in batch}
        stored = []
        uses = {}
        for key, blob in whole_values(source, [key for key in map(Key.parse, labels) if key]):
            try:
                header = open_entry(source, key, blob).entry.header
            except EntryError as error:
                copied.left_out[str(key)] = str(error)
                continue
            store.put(str(key), blob, ttl)
            stored.append(Key.parse(str(key), str(header.get("family"))) or key)
            members = [hints.label_member(*label) for label in labels[str(key)]]
            uses[key.hint("use")] = [hints.USED, *filter(STORABLE.fullmatch, members)]
            sizes[str(key)] = len(blob)
        store.add_members(hints.listings(stored), hints.MAX_MEMBERS, ttl)
        store.add_members(uses, hints.MAX_USES, ttl)
        progress(len(batch))
    # Each write may have made the destination drop an earlier one.
    for names in batches(sizes):
        for name, start in zip(names, store.peek(names, 1), strict=True):
            if start is None:
                copied.left_out[name] = "the destination has dropped it, to stay under its size cap"
            else:
                copied.entries, copied.size = copied.entries + 1, copied.size + sizes[name]
    return copied
