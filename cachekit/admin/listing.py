"""Entries as rows, from their headers and hints alone. No seal is checked for a listing."""

import math
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cachekit import plugin_manager
from cachekit.admin.target import Progress, Target, batches, no_progress, unique
from cachekit.errors import EntryError
from cachekit.format import entry, hints
from cachekit.format.key import Key
from cachekit.reporting.explanation import as_texts

_USUAL_HEADER_BYTES = 4096
_TORCH_PREFIX = "pt2:"
_NOT_READ = "\0" * 201  # It is longer than any name.


class Row(NamedTuple):
    """One entry in a listing."""

    key: str
    kind: str
    name: str
    size: int
    created: float | None = None
    last_used: float | None = None
    compile_seconds: float | None = None
    labels: tuple[tuple[str, str], ...] = ()
    torch: str | None = None
    device: str | None = None

    def as_json(self) -> dict[str, Any]:
        return {**self._asdict(), "labels": [f"{name}={value}" for name, value in self.labels]}


@dataclass(frozen=True)
class Selection:
    """An entry must fit every field that is set."""

    kinds: Sequence[str] = ()
    labels: Sequence[tuple[str, str]] = ()
    older_than: float | None = None
    unused_for: float | None = None
    torch: str | None = None
    device: str | None = None
    pytorch: bool = False  # PyTorch's own `pt2:` entries, in place of ours.
    since: float | None = None  # It was last used at most so many seconds ago.
    name: str | None = None  # The entry's name holds this text.

    @property
    def narrows(self) -> bool:
        return self != Selection(pytorch=self.pytorch)

    def fits(self, row: Row, now: float) -> bool:
        ages = ((self.older_than, row.created), (self.unused_for, row.last_used))
        return (
            (not self.kinds or row.kind in self.kinds)
            and (self.name is None or self.name.lower() in row.name.lower())
            and all(label in row.labels for label in self.labels)
            and all(age is None or (when is not None and now - when >= age) for age, when in ages)
            and (self.since is None or now - (row.last_used or 0) <= self.since)
            and (self.torch is None or _is_version(row.torch or "", self.torch))
            and (self.device is None or _is_device((row.device or "").lower(), self.device.lower()))
        )


def rows(target: Target, selection: Selection, progress: Progress = no_progress) -> Iterator[Row]:
    return completed(target, sketches(target, selection, progress), progress)


def sketches(
    target: Target, selection: Selection, progress: Progress = no_progress
) -> Iterator[Row]:
    """Rows that may lack what only a header tells. In a bucket, each header costs a request."""
    now, needs_headers = time.time(), bool(selection.name or selection.torch or selection.device)
    needs_headers |= selection.older_than is not None  # A copy is younger than its entry.
    if selection.pytorch:
        found = _torch_rows(target, progress)
    else:
        keys = (key for key in target.keys() if not selection.kinds or key.kind in selection.kinds)  # noqa: SIM118
        found = (rows_of if needs_headers else _sketches_of)(target, keys, progress)
    return (row for row in found if selection.fits(row, now))


def completed(
    target: Target, found: Iterable[Row], progress: Progress = no_progress
) -> Iterator[Row]:
    """The same rows in the same order, with what the sketches among them lack."""
    for batch in batches(found):
        keys = [key for row in batch if row.name == _NOT_READ and (key := Key.parse(row.key))]
        whole = {row.key: row for row in rows_of(target, keys, progress)}
        yield from filter(None, (whole.get(it.key) if it.name == _NOT_READ else it for it in batch))


def _sketches_of(target: Target, keys: Iterable[Key], progress: Progress) -> Iterator[Row]:
    for batch in batches(keys):
        listed = zip(batch, target.store.listed([str(key) for key in batch]), strict=True)
        known = {key: facts for key, facts in listed if facts}
        uses = target.store.members([key.hint("use") for key in known], hints.MAX_USES)
        # Without its hint, an entry's labels are those in its header.
        used = {key: use for key, use in zip(known, uses, strict=True) if use}
        for key, use in used.items():
            size, written = known[key]
            row = _row(key, None, size, use)
            yield row._replace(name=_NOT_READ, created=written, last_used=row.last_used or written)
        progress(len(used))
        yield from rows_of(target, [key for key in batch if key not in used], progress)


def rows_of(target: Target, keys: Iterable[Key], progress: Progress = no_progress) -> Iterator[Row]:
    shared_labels: dict[Any, Any] = {}  # Thousands of rows have the same few.
    for batch in batches(keys):
        starts = target.store.peek([str(key) for key in batch], _USUAL_HEADER_BYTES)
        uses = target.store.members([key.hint("use") for key in batch], hints.MAX_USES)
        for key, start, use in zip(batch, starts, uses, strict=True):
            if start is not None:  # An entry may have been evicted since the scan.
                row = _row(key, _header(target, key, *start), start[1], use)
                yield row._replace(labels=shared_labels.setdefault(row.labels, row.labels))
        progress(len(batch))


def _header(target: Target, key: Key, start: bytes, size: int) -> dict[str, Any] | None:
    try:
        return entry.read_header(start)
    except EntryError:
        if len(start) != _USUAL_HEADER_BYTES or size == len(start):
            return None
    (longer,) = target.store.peek([str(key)], entry.MAX_HEADER_BYTES + 256)
    try:
        return entry.read_header(longer[0] if longer else b"")
    except EntryError:
        return None


def texts_in(header: dict[str, Any], field: str) -> dict[str, str]:
    return as_texts(header.get(field))


def _row(key: Key, header: dict[str, Any] | None, size: int, use: dict[str, float]) -> Row:
    kind = sys.intern(key.kind)
    labels = tuple(hints.labels_in(use))
    last_used = _a_time(use.get(hints.USED))
    if header is None:
        return Row(str(key), kind, "(unreadable)", size, last_used=last_used, labels=labels)
    if not use:  # The hint is lost, so these are the writer's labels.
        labels = tuple(sorted(texts_in(header, "labels").items()))
    created = _a_time(header.get("created"))
    torch, device = (
        texts_in(header, "versions").get("torch"),
        _device(kind, texts_in(header, "facts")),
    )
    return Row(
        str(key),
        kind,
        str(header.get("name", ""))[:200],
        size,
        created,
        last_used or created,
        header["compile_seconds"],
        labels,
        torch and sys.intern(torch),
        device and sys.intern(device),
    )


def _a_time(value: object) -> float | None:
    return value if isinstance(value, float) and math.isfinite(value) and 0 < value < 1e11 else None


def _device(kind: str, facts: dict[str, str]) -> str | None:
    if facts.get("gpu", "none") != "none":
        return facts["gpu"]
    if "cpu_flags" in facts:
        return "cpu"
    return "gpu" if plugin_manager.installed().kind_named(kind).is_for_gpu else None


def _is_version(version: str, wanted: str) -> bool:
    """`2.1` stands for 2.1.2+cu121, and not for 2.14."""
    return version.startswith(wanted) and not version[len(wanted) :][:1].isdigit()


def _is_device(device: str, wanted: str) -> bool:
    return device not in ("", "cpu") if wanted in ("gpu", "cuda") else wanted in device


def _torch_rows(target: Target, progress: Progress) -> Iterator[Row]:
    for names in batches(unique(target.store.scan(_TORCH_PREFIX))):
        for name, start in zip(names, target.store.peek(names, 1), strict=True):
            cache, separator, rest = name.removeprefix(_TORCH_PREFIX).partition("::")
            # Only keys of the form `pt2:<cache>::<key>:c1` are torch's.
            if start is not None and separator:
                kind = "pt2:" + (cache if len(cache) < 40 else "autotune")
                yield Row(name, kind, rest.rpartition(":")[0], start[1])
        progress(len(names))
