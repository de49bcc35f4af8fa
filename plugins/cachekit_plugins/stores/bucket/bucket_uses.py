"""The labels and the last use of entries, in one object for each set of entries used together.

An object for each entry would cost a write for each hit. This way a start writes one object, and
the next start of the same program with the same labels overwrites it. Only commands read them.
"""

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence

from cachekit import digest
from cachekit.provisional import hint_purpose
from cachekit_plugins.stores import hint_documents
from cachekit_plugins.stores.bucket.bucket_objects import Objects
from cachekit_plugins.stores.bucket.throttling import Throttled
from cachekit_plugins.stores.hint_documents import Document, Members

_PURPOSE = "uses"
_REREAD_AFTER_SECONDS = 300.0
_MOST_LISTINGS = 8
_MERGED_FOR_SECONDS, _MOST_MERGED = 300.0, 256


def is_record(key: str) -> bool:
    return hint_purpose(key) == _PURPOSE


def _start_of_records(key: str) -> str:
    return ":".join([*key.split(":")[:4], _PURPOSE, ""])


class Uses:
    """The `use` hints of a bucket."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        # For each namespace, this holds when it was read, and each hint's members by record.
        self._read: dict[str, tuple[float, dict[str, Document]]] = {}
        # For each namespace, this holds when our latest record was begun, and the record.
        self._latest: dict[str, tuple[float, Document]] = {}

    def add(self, additions: Mapping[str, Sequence[str]]) -> None:
        now, by_namespace = time.time(), dict[str, Document]()
        for key, names in sorted(additions.items()):
            by_namespace.setdefault(_start_of_records(key), {})[key] = dict.fromkeys(names, now)
        for start, record in by_namespace.items():
            self._write(start, record, now)
        self.forget()

    def _write(self, start: str, new: Document, now: float) -> None:
        """A process that writes often replaces its record, so that commands have few to read."""

        def name_of(record: Document) -> str:
            return start + digest(*(part for key in record for part in (key, *record[key])))

        begun, earlier = self._latest.get(start, (now, {}))
        if now - begun > _MERGED_FOR_SECONDS or len(earlier) + len(new) > _MOST_MERGED:
            begun, earlier = now, {}
        record = {key: earlier.get(key, {}) | new.get(key, {}) for key in sorted({*earlier, *new})}
        name = name_of(record)
        try:
            self._objects.write(name, hint_documents.dump(name, record) or b"{}", is_patient=False)
        except Throttled:
            # Mostly another machine has just written the same record.
            if self._objects.read(name, 1) is None:
                self._objects.write(name, hint_documents.dump(name, record) or b"{}")
        self._latest[start] = (begun, record)
        if earlier and name_of(earlier) != name:
            with contextlib.suppress(Throttled):
                self._objects.delete(name_of(earlier), is_patient=False)

    def members(self, key: str) -> Members:
        merged: Members = {}
        for members in self._hints(key).get(key, {}).values():
            merged |= {name: max(added, merged.get(name, 0)) for name, added in members.items()}
        return merged

    def keys(self, record: str) -> list[str]:
        """Return every hint in the namespace of this record."""
        return [key for key, parts in self._hints(record).items() if any(parts.values())]

    def remove(self, removals: Mapping[str, Sequence[str] | None]) -> None:
        """Take members out of each record that has them. None stands for all members."""

        def edit(record: Document) -> None:
            for key in record.keys() & removals.keys():
                names = removals[key]
                hint_documents.remove(record, key, list(record[key]) if names is None else names)

        if removals:
            self._latest.clear()  # Writing it again would bring back what is removed.
        records = {record for key in removals for record in self._hints(key).get(key, ())}
        self._objects.in_parallel(functools.partial(self._objects.update, edit=edit), list(records))
        for key, names in removals.items():
            for members in self._hints(key).get(key, {}).values():
                for name in list(members) if names is None else names:
                    members.pop(name, None)

    def forget(self) -> None:
        """Read the records again when they are next needed."""
        self._read.clear()

    def _hints(self, key: str) -> dict[str, Document]:
        start = _start_of_records(key)
        read_at, hints = self._read.get(start, (None, {}))
        if read_at is None or time.monotonic() - read_at > _REREAD_AFTER_SECONDS:
            hints = {}
            for name, record in self._records(start).items():
                for hint, members in record.items():
                    hints.setdefault(hint, {})[name] = members
            self._read[start] = (time.monotonic(), hints)
        return hints

    def _records(self, start: str) -> dict[str, Document]:
        """A job may replace its record meanwhile. Its successor is then in a later listing."""
        records: dict[str, Document] = {}
        for listing in range(_MOST_LISTINGS):
            names = [item.name for item in self._objects.list(start) if item.name not in records]
            found = self._objects.in_parallel(self._objects.document, names)
            records.update(zip(names, found, strict=True))
            if listing and all(found):
                break
        return records
