"""A pickle as a list of opcodes, so that a value can be replaced without loading any."""

import pickle
import pickletools
from collections.abc import Iterator
from typing import Any, NamedTuple

_LITERALS = ("BINUNICODE", "BINBYTES", "BININT")


class Step(NamedTuple):
    """One opcode with its argument."""

    code: bytes
    value: Any  # This is the text, bytes or integer that it pushes, or else None.
    before: tuple[Any, Any]  # These were pushed last. A global is its module and its name.


def of(pickled: bytes) -> Iterator[Step]:
    """Frames are optional, and are left out because their lengths would change."""
    steps = list(pickletools.genops(pickled))
    ends = [start for _, _, start in steps[1:]]
    memo: dict[Any, Any] = {}
    before: tuple[Any, Any] = (None, None)
    for (opcode, argument, start), end in zip(steps, [*ends, None], strict=True):
        name = opcode.name
        if name == "FRAME":
            continue
        value = argument if name.removeprefix("SHORT_").startswith(_LITERALS) else None
        yield Step(pickled[start:end], value, before)
        if name == "MEMOIZE" or name.endswith("PUT"):
            memo[len(memo) if argument is None else argument] = before[1]
        elif name.endswith("GET"):
            before = before[1], memo[argument]
        elif name.endswith("GLOBAL"):
            before = None, before if argument is None else tuple(argument.split())
        else:
            before = before[1], value


def pushing(value: str | bytes | int) -> bytes:
    if isinstance(value, int):
        return pickle.BININT + value.to_bytes(4, "little", signed=True)
    opcode = pickle.BINUNICODE if isinstance(value, str) else pickle.BINBYTES
    data = value.encode("utf-8", "surrogatepass") if isinstance(value, str) else value
    return opcode + len(data).to_bytes(4, "little") + data


def is_a_pickle(value: Any) -> bool:
    """Python writes protocol 4 or 5 by default."""
    starts = tuple(pickle.PROTO + bytes([protocol]) for protocol in (4, 5))
    return type(value) is bytes and value.startswith(starts) and value.endswith(pickle.STOP)
