"""Reads the sections of a program, a library, an object or a cubin."""

import re
import struct
from typing import BinaryIO

_MAGIC = b"\x7fELF\x02\x01"  # This is 64 bits, little-endian, as on every machine with CUDA.
_NO_BITS = 8
_CODE = re.compile(r"\.text.*|\.rodata.*|\.data|\.nv\.constant.*")
# A build puts paths into its messages, and nvcc puts their hashes into the names of its kernels.
_PLACE = re.compile(
    rb"[ -~]*(?:/[\w.-]+\.(?:[ch]|[ch]pp|cuh?|cc|inl)\b|_GLOBAL__N_|_INTERNAL_)[ -~]*"
)


def sections(file: BinaryIO) -> dict[str, tuple[int, int]]:
    """The offset and the size of each. A file of another format has none."""
    file.seek(0)
    if not (header := file.read(64)).startswith(_MAGIC):
        return {}
    start, entry_size, count, names_index = struct.unpack_from("<40xQ10xHHH", header)
    table = read(file, (start, entry_size * count))
    rows = [struct.unpack_from("<II16xQQ", table, entry_size * n) for n in range(count)]
    names = read(file, rows[names_index][2:]) if rows else b""
    return {
        names[name : names.index(0, name)].decode("latin-1"): (offset, size)
        for name, kind, offset, size in rows
        if kind != _NO_BITS
    }


def read(file: BinaryIO, span: tuple[int, int]) -> bytes:
    file.seek(span[0])
    return file.read(span[1])


def difference(stored: BinaryIO, fresh: BinaryIO, *, in_same_folders: bool) -> str | None:
    """Name a section in which two builds of the same inputs should not differ, and do.

    Paths in a binary shift every address after them. Where those differ, only the names that it
    exports can be compared.
    """
    old, new = (
        {name: read(file, span) for name, span in sections(file).items()}
        for file in (stored, fresh)
    )
    constants = [
        b"\0".join(data for name, data in side.items() if name.startswith(".rodata"))
        for side in (old, new)
    ]
    places = [[it for it in side.split(b"\0") if _PLACE.fullmatch(it)] for side in constants]
    if places[0] != places[1]:
        exported = [side.get(".dynstr", b"").count(0) for side in (old, new)]
        return "the number of its symbols" if exported[0] != exported[1] else None
    for name in sorted({*old, *new}):
        is_compared = _CODE.fullmatch(name) or (name == ".nv_fatbin" and in_same_folders)
        if is_compared and not _PLACE.search(name.encode()) and old.get(name) != new.get(name):
            return f"its section {name}"
    return None
