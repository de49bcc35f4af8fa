"""The record of one process's run: its fields, and its place in a store.

A record is one value in one of a fixed number of slots. There is no index, so processes that start
together write to no common key. Each takes the stalest of a few slots that it picks at random.
"""

import contextlib
import json
import math
import random
import time
from collections.abc import Iterable, Iterator
from typing import Any

from cachekit.api.store import Store
from cachekit.format import entry, hints
from cachekit.format.header import make_header
from cachekit.reporting.phases import PHASES

Record = dict[str, Any]

SLOTS = 4096
LIFETIME_SECONDS = 14 * 86400
LIMIT = 64 * 1024
_CHOICES = 3
_FILE = "run.json"
_LARGEST_NUMBER = 1e12
_CLOCK_SKEW_SECONDS = 86400

# A dict with the key `str` stands for any names, and a list for any number of its one item.
_COUNTS = {
    **dict.fromkeys(("hits", "misses", "bypasses"), int),
    **{f"{of}_reasons": {str: int} for of in ("miss", "bypass", "skip")},
}
_WORK = dict.fromkeys(("kind", "name", "reason", "detail"), str)
_FIELDS = {
    **dict.fromkeys(("id", "host", "rank", "program"), str),
    "pid": int,
    "time": float,
    "labels": {str: str},
    "versions": {str: str},
    **_COUNTS,
    "bytes_loaded": int,
    "fault_reasons": {str: int},
    "lookups": {str: int},
    "lookup_seconds": float,
    "kinds": {str: _COUNTS},
    "seconds": dict.fromkeys(("start_up", *PHASES, "saved"), float),
    "costliest_misses": [
        {
            **_WORK,
            **dict.fromkeys(("key", "nearest"), str),
            **dict.fromkeys(("seconds", "time"), float),
            "causes": [str],
            "differences": [dict.fromkeys(("name", "old", "new"), str)],
        }
    ],
    "not_cached": [_WORK],
    "audit_findings": int,
    "findings": [str],
}
_LACKING_IN_OLDER_RECORDS = {"audit_findings": 0, "findings": [], "fault_reasons": {}}
_LACKING_IN_OLDER_RECORDS |= {"lookups": {}, "lookup_seconds": 0.0}


def conformed(record: Any, fields: Any = _FIELDS) -> Any:
    """Return the known fields, cut to size. Raise `ValueError` for a value of the wrong type."""
    if isinstance(fields, dict) and isinstance(record, dict):
        wanted = dict.fromkeys(record, fields[str]) if str in fields else fields
        return {name: conformed(record.get(name), of) for name, of in wanted.items()}
    if isinstance(fields, list) and isinstance(record, list):
        return [conformed(item, fields[0]) for item in record]
    if fields is str and type(record) is str:
        return record[:400]
    is_number = fields in (int, float) and type(record) in (int, fields)
    if is_number and abs(record) < _LARGEST_NUMBER and (fields is float or record >= 0):
        return round(record, 3)
    raise ValueError(f"a run's record holds {type(record).__name__} where it must not")


def parse(text: bytes) -> Record:
    """Raise `ValueError` for anything but a run's record, of this release or an earlier one."""
    try:
        record: Record = conformed(_LACKING_IN_OLDER_RECORDS | json.loads(text))
    except (TypeError, RecursionError):
        raise ValueError("it holds no JSON object") from None
    return record


def prefix(namespace: str) -> str:
    return hints.name(namespace, "run", "")


class Slot:
    """The place of this process's record in one store. It is chosen at the first write."""

    def __init__(self, namespace: str, ttl: int | None) -> None:
        self._namespace, self._ttl, self._name = namespace, ttl, ""

    def write(self, store: Store, record: Record) -> None:
        """It is stored as an unsigned entry, so that the same careful decoder reads it."""
        self._name = self._name or _choose_slot(store, self._namespace)
        files = {_FILE: json.dumps(record).encode()}
        with contextlib.suppress(ValueError):  # Huge labels cost the record, and are no outage.
            blob = entry.encode(make_header(self._name, "run", ""), files, None, LIMIT)
            store.put(self._name, blob, min(self._ttl or LIFETIME_SECONDS, LIFETIME_SECONDS))


def _choose_slot(store: Store, namespace: str) -> str:
    # The job may have seeded the shared generator, alike on every machine.
    numbers = random.SystemRandom().sample(range(SLOTS), _CHOICES)
    names = [f"{prefix(namespace)}{number}" for number in numbers]
    times = {name: record["time"] for name, record in read(store, names)}
    return min(names, key=lambda name: times.get(name, -math.inf))


def read(store: Store, slots: Iterable[str]) -> Iterator[tuple[str, Record]]:
    """Skips what is damaged or forged, and what has outlived its time in a store with no expiry."""
    names, now = list(slots), time.time()
    for name, blob in zip(names, store.get(names, LIMIT, lambda: None), strict=True):
        try:
            record = parse(entry.decode(blob or b"", name, None, LIMIT).files[_FILE])
        except (ValueError, KeyError):
            continue
        if -_CLOCK_SKEW_SECONDS < now - record["time"] < LIFETIME_SECONDS:
            yield name, record
