"""What cachekit says on stderr.

Not through `warnings`, which `-W error` would turn into a broken job, nor `logging`, which a
training framework may have silenced.
"""

import contextlib
import re
import sys
from collections.abc import Iterator

_said: dict[str, object] = {}
_muted = False
_collected: list[str] | None = None


def as_text(text: str) -> str:
    """Spell out control characters, so that stored or typed text cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str) -> None:
    if _collected is not None:
        _collected.append(text)
    if _muted or _collected is not None:
        return
    # A daemon may have closed stderr or set it to None.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"cachekit: {as_text(text)}\n")
        sys.stderr.flush()


def warn_once(topic: str, text: str) -> None:
    """Say `text` unless this process has already spoken on `topic`."""
    claim = object()
    # `setdefault` is atomic and, unlike a lock, safe across a fork.
    if _said.setdefault(topic, claim) is claim:
        say(text)


def mute() -> None:
    """Say nothing more: for compile workers, whose parent meets the same faults."""
    global _muted
    _muted = True


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """Gather what would be said, for a report of its own."""
    global _collected
    gathered: list[str] = []
    _collected = gathered
    try:
        yield gathered
    finally:
        _collected = None


def error_text(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:500]


def redact_url(url: str) -> str:
    """The URL without credentials or options, however badly it is formed."""
    scheme, separator, rest = url.partition("://")
    if not separator or not scheme.replace("+", "").replace("-", "").isalnum():
        scheme, separator, rest = "", "", url
    if "@" in rest:
        before, _, after = rest.rpartition("@")
        # After a "?", the "@" may be inside an option, and what follows it part of a password.
        return f"{scheme}{separator}***" + ("" if "?" in before else f"@{after.partition('?')[0]}")
    location = rest.partition("?")[0]
    # `user:password` with the host forgotten looks like a port that is not a number.
    location = re.sub(r"^([^/\[:]*):(?![0-9]{1,5}(/|$)).*", r"\1:***", location, flags=re.DOTALL)
    return f"{scheme}{separator}{location}"


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


def format_duration(seconds: float, roughly: bool = False) -> str:
    """Use the largest unit that fits exactly or, if `roughly`, that fits at least twice."""
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length if roughly else seconds and seconds % length == 0:
            return f"{seconds // length:.0f}{unit}"
    return f"{seconds:.0f}s" if roughly else f"{seconds:g}s"
