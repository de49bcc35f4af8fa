"""What cachekit says on stderr.

Not through `warnings`, which `-W error` would turn into a broken job, nor `logging`, which a
training framework may have silenced.
"""

import contextlib
import re
import sys

_said: dict[str, object] = {}
_muted = False


def as_text(text: str) -> str:
    """Spell out control characters, so that stored or typed text cannot drive a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(text: str) -> None:
    if _muted:
        return
    # A daemon may have closed stderr or set it to None.
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"cachekit: {as_text(text)}\n")
        sys.stderr.flush()


def warn_once(topic: str, text: str) -> None:
    """Say `text` unless this process has already spoken on `topic`."""
    claim = object()
    if _said.setdefault(topic, claim) is claim:  # Atomic, and safe across a fork, unlike a lock.
        say(text)


def mute() -> None:
    """Say nothing more: for compile workers, whose parent meets the same faults."""
    global _muted
    _muted = True


def describe(error: BaseException) -> str:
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
