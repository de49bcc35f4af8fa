"""Takes the lines of a model's source out of a pickled graph. Files and line numbers stay.

torch quotes them in stack traces and in the comments of printed graphs, in many fields that differ
by version. So every text in the pickle is searched, and overwritten in place.
"""

import pickletools
import re

_IN_A_STACK_TRACE = rb'^ *File ".*", line \d+, in .*\n(?P<lines>(?: +(?! |File ").*\n?)+)'
_IN_A_COMMENT = rb"^ *(?:#|//).*? File: .*?, code: (?P<line>.*)"
_QUOTED = re.compile(_IN_A_STACK_TRACE + b"|" + _IN_A_COMMENT, re.MULTILINE)
_PICKLE = re.compile(rb"\x80[\x02-\x05].*\.", re.DOTALL)


def blanked(pickled: bytes) -> bytes:
    if b"File" not in pickled:
        return pickled
    result = bytearray(pickled)
    for operation, value, position in pickletools.genops(pickled):
        if "BINUNICODE" in operation.name and "File" in str(value):
            old = str(value).encode("utf-8", "surrogatepass")
            new = _QUOTED.sub(_blank, old)
        elif isinstance(value, bytes) and _PICKLE.fullmatch(value):
            old, new = value, _blanked_if_a_pickle(value)
        else:
            continue
        start = pickled.index(old, position)
        result[start : start + len(old)] = new
    return bytes(result)


def _blanked_if_a_pickle(value: bytes) -> bytes:
    try:
        return blanked(value)
    except ValueError:
        return value


def _blank(found: re.Match[bytes]) -> bytes:
    start = found.start("line" if found["lines"] is None else "lines") - found.start()
    return found[0][:start] + re.sub(rb"[^\n]", b" ", found[0][start:])
