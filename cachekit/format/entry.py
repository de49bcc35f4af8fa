"""The stored format. An entry is one msgpack map with these fields, in this order:

    format    1
    header    a map of plain data, readable from a prefix of the entry
    seal      {"sha256": bytes, "hmac": bytes if signed}, over the header's bytes and the payload
    payload   bytes: one zstd frame over a msgpack map of file name -> bytes

Nothing is decompressed before the seal has been checked, and nothing here unpickles.
"""

import contextlib
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgpack

from cachekit.errors import EntryError
from cachekit.format import seal
from cachekit.format.key import FORMAT
from cachekit.util.reasons import Miss

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_HEADER_BYTES = 256 * 1024
MAX_HEADER_DEPTH = 8
MAX_FILES = 1024
# The limit on an entry's unpacked size is this multiple of the limit on its stored size.
UNPACKED_PER_STORED_BYTE = 4
_FILE_NAME = re.compile(r"(?!\.\.?$)[^/\\:\x00-\x1f]{1,255}")
_BYTES_LENGTH_WIDTH = {0xC4: 1, 0xC5: 2, 0xC6: 4}  # msgpack's bin 8, bin 16 and bin 32.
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
    _check_files(files)
    packed = msgpack.packb(dict(files))
    _check_size("unpacked size", len(packed), max_size * UNPACKED_PER_STORED_BYTE)
    payload = zstd.compress(packed, level=3)
    header = {**header, "unpacked_bytes": len(packed), "signer": seal.signer_id(secret)}
    _check_header(header)
    header_bytes = msgpack.packb(header, unicode_errors="backslashreplace")
    _check_size("header", len(header_bytes), MAX_HEADER_BYTES)
    blob = frame(header_bytes, payload, secret)
    _check_size("size", len(blob), max_size)
    return blob


def frame(header: bytes, payload: bytes, secret: bytes | None) -> bytes:
    """Seal an encoded header and payload into one document."""
    pack = msgpack.packb
    fields = (
        (pack("format"), pack(FORMAT)),
        (pack("header"), header),
        (pack("seal"), pack(seal.make(header, payload, secret))),
        (pack("payload"), pack(payload)),
    )
    return b"".join([b"\x84", *(part for field in fields for part in field)])


def decode(blob: bytes, key: str, secret: bytes | None, max_size: int) -> Entry:
    """The entry in `blob`, if it is whole, trusted and was stored for `key`; else EntryError."""
    with _as_entry_error():
        _check_size("size", len(blob), max_size)
        header_bytes, stored_seal, payload = _split(blob, max_size)
        seal.check(stored_seal, header_bytes, payload, secret)
        header = msgpack.unpackb(header_bytes)
        _check_header(header)
        if header["key"] != key:
            raise EntryError("it was stored under another key", Miss.WRONG_KEY)
        unpacked_size = header["unpacked_bytes"]
        _check_size("unpacked size", unpacked_size, max_size * UNPACKED_PER_STORED_BYTE)
        return Entry(header, _unpack_files(_decompress(payload, unpacked_size)), len(blob))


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
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException, zstd.ZstdError) as error:
        raise EntryError(f"it is not a cachekit entry ({type(error).__name__})") from None


def _expect(reader: Any, field: str) -> None:
    if reader.unpack() != field:
        raise EntryError(f"its {field} is missing")


def _read_to_seal(blob: bytes) -> tuple[Any, bytes]:
    # Only a bounded prefix meets the parser, and no array is built from it.
    prefix = blob[: MAX_HEADER_BYTES + 256]
    reader = msgpack.Unpacker(max_array_len=0, max_map_len=8, read_size=len(prefix) + 1)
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


def _split(blob: bytes, max_size: int) -> tuple[bytes, object, bytes]:
    reader, header_bytes = _read_to_seal(blob)
    _expect(reader, "seal")
    stored_seal = reader.unpack()
    _expect(reader, "payload")

    marker = reader.tell()
    width = _BYTES_LENGTH_WIDTH.get(blob[marker]) if marker < len(blob) else None
    if width is None:
        raise EntryError("its payload is missing")
    start = marker + 1 + width
    end = start + int.from_bytes(blob[marker + 1 : start], "big")
    _check_size("size", end, max_size)  # A store hands over only the start of such a value.
    if end != len(blob):
        raise EntryError("it is cut short" if end > len(blob) else "it has bytes after its end")
    return header_bytes, stored_seal, blob[start:]


def _decompress(payload: bytes, size: int) -> bytes:
    decompressor = zstd.ZstdDecompressor()
    data: bytes = decompressor.decompress(payload, max_length=max(size, 0) + 1)
    if len(data) != size or not decompressor.eof or decompressor.unused_data:
        raise EntryError("its payload does not have the stated size")
    return data


def _unpack_files(packed: bytes) -> dict[str, bytes]:
    maps_seen = 0

    def only_one_map(files: dict[str, bytes]) -> dict[str, bytes]:
        # With arrays ruled out too, a payload cannot swell into millions of objects.
        nonlocal maps_seen
        maps_seen += 1
        if maps_seen > 1:
            raise EntryError("its payload is nested")
        return files

    files: dict[str, bytes] = msgpack.unpackb(
        packed, max_array_len=0, max_map_len=MAX_FILES, object_hook=only_one_map
    )
    _check_files(files)
    return files


def _check_files(files: object) -> None:
    if not isinstance(files, Mapping) or len(files) > MAX_FILES:
        raise EntryError(f"its payload is not a map of at most {MAX_FILES} files")
    for name, content in files.items():
        if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
            raise EntryError(f"{name!r:.80} is not a plain file name")
        if not isinstance(content, bytes):
            raise EntryError(f"its file {name!r:.80} is not bytes")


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
