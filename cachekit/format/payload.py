"""An entry's payload: one zstd frame over a msgpack map of file name to bytes.

It is written and read as a stream. msgpack's own functions would copy each file several times.
"""

import io
import re
import sys
from collections.abc import Iterator, Mapping, Sequence

import msgpack

from cachekit.errors import EntryError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

ZstdError = zstd.ZstdError
MAX_FILES = 1024
# These map msgpack's markers for bytes, text and maps to the width of the length that follows.
BYTES_LENGTH_WIDTH = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_TEXT_LENGTH_WIDTH = {0xD9: 1, 0xDA: 2}
_MAP_LENGTH_WIDTH = {0xDE: 2}
_CHUNK_BYTES = 1 << 20
_FILE_NAME = re.compile(r"(?!\.\.?$)[^/\\:\x00-\x1f]{1,255}")
_NOT_A_MAP = f"its payload is not a map of at most {MAX_FILES} files"


def pack(files: object) -> list[bytes]:
    """Return the pieces of the msgpack map. The files' contents are among them as they are."""
    if not isinstance(files, Mapping) or len(files) > MAX_FILES:
        raise EntryError(_NOT_A_MAP)
    pieces = [msgpack.Packer().pack_map_header(len(files))]
    for name, content in files.items():
        _check_name(name)
        if not isinstance(content, bytes):
            raise EntryError(f"its file {name!r:.80} is not bytes")
        pieces += [msgpack.packb(name) + b"\xc6" + len(content).to_bytes(4, "big"), content]
    return pieces


def compress(pieces: Sequence[bytes]) -> Iterator[bytes]:
    compressor = zstd.ZstdCompressor(level=3)
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK_BYTES):
            yield compressor.compress(memoryview(piece)[start : start + _CHUNK_BYTES])
    yield compressor.flush()


def unpack(compressed: memoryview, size: int) -> dict[str, bytes]:
    """Return the files, having decompressed no more than the stated `size`."""
    stream, files = _Stream(compressed, size), {}
    count = stream.length(_MAP_LENGTH_WIDTH, range(0x80, 0x90))
    if count > MAX_FILES:
        raise EntryError(_NOT_A_MAP)
    for _ in range(count):
        name = stream.read(stream.length(_TEXT_LENGTH_WIDTH, range(0xA0, 0xC0))).decode()
        _check_name(name)
        files[name] = stream.read(stream.length(BYTES_LENGTH_WIDTH))
    stream.require_end()
    return files


class _Stream:
    """The decompressed bytes of a payload."""

    def __init__(self, compressed: memoryview, size: int) -> None:
        self._compressed, self._left = compressed, size
        self._decompressor = zstd.ZstdDecompressor()

    def length(self, widths: Mapping[int, int], short_forms: range = range(0)) -> int:
        """Read the marker and the length of a msgpack value of the expected type."""
        (marker,) = self.read(1)
        if marker in short_forms:
            return short_forms.index(marker)
        if marker not in widths:
            raise EntryError(_NOT_A_MAP)
        return int.from_bytes(self.read(widths[marker]), "big")

    def read(self, count: int) -> bytes:
        self._left -= count
        data = io.BytesIO()
        while self._left >= 0 and data.tell() < count and not self._is_spent():
            data.write(self._next(min(count - data.tell(), _CHUNK_BYTES)))
        if self._left < 0 or data.tell() < count:
            raise EntryError("its payload does not have the stated size")
        return data.getvalue()

    def require_end(self) -> None:
        while not self._is_spent():
            if self._next(1):
                break
        else:
            is_whole = self._decompressor.eof and not self._decompressor.unused_data
            if is_whole and not self._left and not self._compressed:
                return
        raise EntryError("its payload does not have the stated size")

    def _is_spent(self) -> bool:
        return self._decompressor.eof or (self._decompressor.needs_input and not self._compressed)

    def _next(self, most: int) -> bytes:
        fed = _CHUNK_BYTES if self._decompressor.needs_input else 0
        chunk, self._compressed = self._compressed[:fed], self._compressed[fed:]
        data: bytes = self._decompressor.decompress(chunk, max_length=most)
        return data


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not _FILE_NAME.fullmatch(name):
        raise EntryError(f"{name!r:.80} is not a plain file name")
