"""The weights in an AOTInductor library: where torch puts them, and a library without them."""

import json
import re
import sys
from pathlib import Path

from cachekit import Files, Refused

_CODE, _GAP = "model.so", "gap.json"
# torch assembles a gap that starts with this, and then writes the weights over it.
_MARKER = 0x1234567899ABCDEF.to_bytes(8, sys.byteorder)
_GAP_IN_ASSEMBLY = re.compile(r"\.quad 0x1234567899abcdef\s+\.space (\d+)")


class WeightsObject:
    """The object file that torch assembles for the weights."""

    def __init__(self, source: Path, target: Path) -> None:
        assembly = source.read_text()
        gap = _GAP_IN_ASSEMBLY.search(assembly)
        self._target = target
        # torch writes small weights as `.byte` lines, and leaves a gap for large ones.
        self._few = bytes(map(int, re.findall(r"\.byte (\d+)", assembly)))
        self._size = int(gap[1]) + len(_MARKER) if gap else 0
        self._start = 0

    def fake(self) -> None:
        """Stand in for the assembler, with a file that torch can write the weights into."""
        self._target.write_bytes(_MARKER)

    def note_the_gap(self) -> None:
        """Call this after the assembler has run, and before torch fills the gap."""
        with self._target.open("rb") as file:
            self._start = file.read(1024).find(_MARKER)

    def weights(self) -> bytes:
        if not self._size:
            return self._few
        with self._target.open("rb") as file:
            file.seek(self._start)
            return file.read(self._size)


def without_weights(library: Path, weights: bytes) -> Files:
    whole = library.read_bytes()
    start = whole.find(weights)
    if start < 0 or (weights and whole.find(weights, start + 1) >= 0):
        raise Refused("the weights cannot be told from the rest of the library")
    gap = json.dumps({"start": start, "size": len(weights)}).encode()
    return {_CODE: whole[:start] + whole[start + len(weights) :], _GAP: gap}


def write_with_weights(library: Path, files: Files, weights: bytes) -> None:
    gap, code = json.loads(files[_GAP]), files[_CODE]
    if gap["size"] != len(weights):
        raise ValueError(f"it has room for {gap['size']} bytes of weights, not {len(weights)}")
    library.unlink(missing_ok=True)  # Another process may have the old one loaded.
    with library.open("wb") as file:
        file.writelines((code[: gap["start"]], weights, code[gap["start"] :]))
    library.chmod(0o755)
