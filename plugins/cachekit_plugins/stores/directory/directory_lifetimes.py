"""How long each item of a directory store lives after its last use.

The lifetime stands in a file beside the item, so the item itself keeps its released format. That
file is only ever appended to, and its longest line counts, so racing writers cannot shorten a life.
"""

import contextlib
import math
import os

from cachekit import digest

PREFIX = ".cachekit-ttl-"
_NEVER = b"never"
_UNRECORDED = b"unrecorded"  # The item was written by a release that kept no lifetimes.
_LONGEST_RECORD_BYTES = 4096
_SAFELY = os.O_NONBLOCK | os.O_NOFOLLOW


def record_of(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, PREFIX + digest(name))


def seconds(path: str, unrecorded: float) -> float:
    """Return the lifetime, which is infinite for `never` and for a record that cannot be read."""
    try:
        with open(os.open(record_of(path), os.O_RDONLY | _SAFELY), "rb") as file:
            text = file.read(_LONGEST_RECORD_BYTES) or b""
        lines = [unrecorded if line == _UNRECORDED else int(line) for line in text.split()]
        return max(lines) if text.endswith(b"\n") else math.inf
    except FileNotFoundError:
        return unrecorded
    except (OSError, ValueError):
        return math.inf


def extend(path: str, ttl: int | None, mode: int) -> None:
    """Call it before the item is published, which would otherwise pass for an unrecorded one."""
    record, line = record_of(path), b"%d" % ttl if ttl else _NEVER
    if not os.path.lexists(path):
        with contextlib.suppress(FileNotFoundError):
            os.utime(record)  # A trim must not take a leftover record for abandoned now.
    elif not os.path.lexists(record):
        line = _UNRECORDED + b"\n" + line
    if seconds(path, unrecorded=0) >= (ttl or math.inf):
        return
    descriptor = os.open(record, os.O_WRONLY | os.O_CREAT | os.O_APPEND | _SAFELY, 0o600)
    with open(descriptor, "ab") as file:
        file.write(line + b"\n")
        with contextlib.suppress(PermissionError):  # Another user made it, and has set its mode.
            os.fchmod(descriptor, mode)
