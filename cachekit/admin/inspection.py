"""One entry in full, and the reasons for misses. Nothing here unpickles."""

import os
import pickletools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cachekit.admin.listing import Row, rows_of, texts_in
from cachekit.admin.target import NotFound, Target
from cachekit.errors import CachekitError, EntryError
from cachekit.format import entry, seal
from cachekit.format.entry import Entry
from cachekit.format.key import Key
from cachekit.reporting import explanation
from cachekit.reporting.explanation import Difference, Explanation, MissRecord
from cachekit.util.reasons import Miss

_SOURCE_MARKS = ("async_compile", "@triton.jit")


@dataclass(frozen=True)
class Opened:
    """A decoded entry, and the state of its seal."""

    entry: Entry
    seal: str  # "unsigned", "signed", or "other signer": signed, but not with a secret of ours.


def open_entry(target: Target, key: Key, blob: bytes | None = None) -> Opened:
    """Raises EntryError for damage, and for a false claim to our signature."""
    settings = target.settings
    if blob is None:
        (blob,) = target.store.get([str(key)], settings.max_entry_size, lambda: None)
    if blob is None:
        raise NotFound(f"{key} is no longer in the store")
    found = entry.decode(blob, str(key), None, settings.max_entry_size)
    signer = found.header.get("signer")
    if settings.secret and signer == seal.signer_id(settings.secret):
        entry.decode(blob, str(key), settings.secret, settings.max_entry_size)
        return Opened(found, "signed")
    return Opened(found, "other signer" if signer else "unsigned")


def details_of(target: Target, key: Key, opened: Opened) -> dict[str, Any]:
    header = opened.entry.header
    row = next(rows_of(target, [key]), Row(str(key), key.kind, "", opened.entry.size))
    stripped = texts_in(header, "stripped")
    return {
        **row.as_json(),
        "producer": str(header.get("producer", "")),
        "versions": texts_in(header, "versions"),
        "facts": texts_in(header, "facts"),
        "stripped": {rule: int(count) for rule, count in stripped.items() if count.isdecimal()},
        "seal": opened.seal,
        "signer": str(header.get("signer", "")),
        "files": {name: len(content) for name, content in opened.entry.files.items()},
    }


def extract(found: Entry, folder: str) -> list[str]:
    """Write its files, and the source and binaries inside its pickles. Nothing is replaced."""
    files = dict(found.files)
    for name, content in found.files.items():
        if name.endswith(".pickle"):
            for number, (suffix, part) in enumerate(_parts_of_pickle(content), 1):
                files.setdefault(f"{name.removesuffix('.pickle')[:200]}-{number}{suffix}", part)
    paths = {os.path.join(folder, name): content for name, content in files.items()}
    if taken := [path for path in paths if os.path.lexists(path)]:
        raise CachekitError(f"{taken[0]} exists; extract into an empty folder")
    os.makedirs(folder, exist_ok=True)
    for path, content in paths.items():
        with open(path, "xb") as file:
            file.write(content)
    return list(paths)


def _parts_of_pickle(data: bytes) -> Iterator[tuple[str, bytes]]:
    """Read as a list of opcodes, none of which is run."""
    seen = set()
    try:
        for _, value, _ in pickletools.genops(data):
            if isinstance(value, bytes) and value.startswith(b"\x7fELF") and value not in seen:
                seen.add(value)
                yield ".elf", value
            elif isinstance(value, str) and _is_source(value):
                yield ".py", value.encode("utf-8", "backslashreplace")
    except ValueError:
        return


def _is_source(text: str) -> bool:
    return any(mark in text for mark in _SOURCE_MARKS) and bool(re.search(r"(?m)^import ", text))


def recent_misses(target: Target, count: int) -> list[Explanation]:
    records = explanation.recent_records(target.store, target.settings.namespace)
    return [_explain(target, record) for record in records[:count]]


def explain_entry(target: Target, key: Key) -> Explanation:
    """Why this entry had to be compiled, when those before it were there."""
    found = open_entry(target, key).entry
    header = found.header
    name, family = (str(header.get(field, "")) for field in ("name", "family"))
    created = header.get("created")
    when = created if isinstance(created, float) else 0.0
    inputs = explanation.inputs_of(found)
    origin = (str(header.get(field, "")) for field in ("program", "process"))
    record = MissRecord(str(key), name, family, Miss.ABSENT.value, "", inputs, when, *origin)
    return _explain(target, record)


def compare(target: Target, old: Key, new: Key) -> list[Difference]:
    inputs = []
    for key in (old, new):
        try:
            found = open_entry(target, key).entry
        except EntryError as error:
            raise CachekitError(f"cannot read {key}: {error}") from None
        inputs.append({"kind": key.kind, **explanation.inputs_of(found)})
    return explanation.compare(*inputs)


def _explain(target: Target, record: MissRecord) -> Explanation:
    return explanation.explain(target.store, record, target.settings.max_entry_size)
