"""The stored format. An entry is one msgpack map with these fields, in this order:

    format    1
    header    a map of plain data, readable from a prefix of the entry
    seal      {"sha256": bytes, "hmac": bytes if signed}, over the header's bytes and the payload
    payload   bytes: one zstd frame over a msgpack map of file name -> bytes

Nothing is decompressed before the seal has been checked, and nothing here unpickles.
"""

import contextlib
import io
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgpack

from cachekit.errors import EntryError
from cachekit.format import payload, seal
from cachekit.format.key import FORMAT
from cachekit.util.reasons import Miss

MAX_HEADER_BYTES = 256 * 1024
MAX_HEADER_DEPTH = 8
# The limit on an entry's unpacked size is this multiple of the limit on its stored size.
UNPACKED_PER_STORED_BYTE = 4
_REQUIRED_FIELDS = {"key": str, "unpacked_bytes": int, "compile_seconds": float}

Files = Mapping[str, bytes]


@dataclass(frozen=True)
class Entry:
    """An entry whose seal has been checked. `size` is that of its stored form."""

    header: dict[str, Any]
    files: dict[str, bytes]
    size: int


def encode(header: Mapping[str, Any], files: Files, secret: bytes | None, max_size: int) -> bytes:
    """Raises EntryError for what `decode` would refuse."""
    pieces = payload.pack(files)
    unpacked_size = sum(map(len, pieces))
    _check_size("unpacked size", unpacked_size, max_size * UNPACKED_PER_STORED_BYTE)
    header = {**header, "unpacked_bytes": unpacked_size, "signer": seal.signer_id(secret)}
    _check_header(header)
    header_bytes = msgpack.packb(header, unicode_errors="backslashreplace")
    _check_size("header", len(header_bytes), MAX_HEADER_BYTES)
    blob = frame(header_bytes, payload.compress(pieces), secret)
    _check_size("size", len(blob), max_size)
    return blob


def frame(header: bytes, chunks: Iterable[bytes], secret: bytes | None) -> bytes:
    """Seal an encoded header and a payload into one document, without a copy of the payload."""

    def start(payload: bytes | memoryview) -> bytes:
        pack = msgpack.packb
        fields = (
            (pack("format"), pack(FORMAT)),
            (pack("header"), header),
            (pack("seal"), pack(seal.make(header, payload, secret))),
            (pack("payload"), b"\xc6" + len(payload).to_bytes(4, "big")),
        )
        return b"".join([b"\x84", *(part for field in fields for part in field)])

    # The start has the same length for any payload, so it is written again once that is known.
    document = io.BytesIO()
    offset = document.write(start(b""))
    document.writelines(chunks)
    with document.getbuffer() as view:
        view[:offset] = start(view[offset:])
    return document.getvalue()


def is_whole(blob: bytes) -> bool:
    """Whether it is as long as it says. A store returns only the start of a value over a limit."""
    try:
        with _as_entry_error():
            _split(blob, len(blob))
    except EntryError:
        return False
    return True


def decode(blob: bytes, key: str, secret: bytes | None, max_size: int) -> Entry:
    """The entry in `blob`, if it is whole, trusted and was stored for `key`; else EntryError."""
    with _as_entry_error():
        _check_size("size", len(blob), max_size)
        header_bytes, stored_seal, compressed = _split(blob, max_size)
        seal.check(stored_seal, header_bytes, compressed, secret)
        header = msgpack.unpackb(header_bytes)
        _check_header(header)
        if header["key"] != key:
            raise EntryError("it was stored under another key", Miss.WRONG_KEY)
        unpacked_size = header["unpacked_bytes"]
        _check_size("unpacked size", unpacked_size, max_size * UNPACKED_PER_STORED_BYTE)
        return Entry(header, payload.unpack(compressed, unpacked_size), len(blob))


def read_header(prefix: bytes) -> dict[str, Any]:
    """The header at the start of an entry, for a listing. Its seal is not checked."""
    with _as_entry_error():
        header: dict[str, Any] = msgpack.unpackb(_read_to_seal(prefix)[1])
        _check_header(header)
        return header


@contextlib.contextmanager
def _as_entry_error() -> Iterator[None]:
    try:
        yield
    except EntryError:
        raise
    except (
        ValueError,
        TypeError,
        OverflowError,
        RecursionError,
        msgpack.UnpackException,
        payload.ZstdError,
    ) as error:
        raise EntryError(f"it is not a cachekit entry ({type(error).__name__})") from None


def _expect(reader: Any, field: str) -> None:
    if reader.unpack() != field:
        raise EntryError(f"its {field} is missing")


def _read_to_seal(blob: bytes) -> tuple[Any, bytes]:
    # Only a bounded prefix meets the parser, which builds no long array from it. Pure-Python
    # msgpack applies these limits to what it skips too.
    prefix = blob[: MAX_HEADER_BYTES + 256]
    reader = msgpack.Unpacker(max_array_len=256, max_map_len=len(prefix), read_size=len(prefix) + 1)
    reader.feed(prefix)
    field_count = reader.read_map_header()
    _expect(reader, "format")
    version = reader.unpack()
    if type(version) is int and version > FORMAT:
        raise EntryError(f"it has format {version}, from a newer cachekit", Miss.NEWER_FORMAT)
    if type(version) is not int or version != FORMAT or field_count != 4:
        raise EntryError("it is not a cachekit entry")
    _expect(reader, "header")
    header_start = reader.tell()
    reader.skip()
    return reader, blob[header_start : reader.tell()]


def _split(blob: bytes, max_size: int) -> tuple[bytes, object, memoryview]:
    reader, header_bytes = _read_to_seal(blob)
    _expect(reader, "seal")
    stored_seal = reader.unpack()
    _expect(reader, "payload")

    marker = reader.tell()
    width = payload.BYTES_LENGTH_WIDTH.get(blob[marker]) if marker < len(blob) else None
    if width is None:
        raise EntryError("its payload is missing")
    start = marker + 1 + width
    end = start + int.from_bytes(blob[marker + 1 : start], "big")
    _check_size("size", end, max_size)  # A store hands over only the start of such a value.
    if end != len(blob):
        raise EntryError("it is cut short" if end > len(blob) else "it has bytes after its end")
    return header_bytes, stored_seal, memoryview(blob)[start:]


def _check_header(header: object) -> None:
    if not isinstance(header, dict):
        raise EntryError("its header is not a map")
    for field, expected_type in _REQUIRED_FIELDS.items():
        if not isinstance(header.get(field), expected_type):
            raise EntryError(f"its header has no {field}")
    if not 0 <= header["compile_seconds"] < 1e9:
        raise EntryError("its compile time is impossible")
    level: list[object] = [header]
    for _ in range(MAX_HEADER_DEPTH):
        level = [
            child
            for value in level
            if isinstance(value, dict | list)
            for child in (value.values() if isinstance(value, dict) else value)
        ]
    if any(isinstance(value, dict | list) for value in level):
        raise EntryError(f"its header is nested over {MAX_HEADER_DEPTH} deep", Miss.TOO_LARGE)


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise EntryError(f"its {what} of {size} bytes is over the limit of {limit}", Miss.TOO_LARGE)
