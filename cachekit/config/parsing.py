"""Single setting values, read the way people type them.

Each parser takes text or the natural Python type, and raises ValueError with the cause. The
caller adds the name of the setting.
"""

import contextlib
import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta

from cachekit.format.key import escape

MIN_SECRET_BYTES = 16
_MAX_SECONDS = 100 * 365 * 86400  # This is far below what Redis and thread timeouts accept.
_SECONDS = {
    "": 1,
    "ms": 0.001,
    "s": 1,
    "m": 60,
    "h": 3600,
    "d": 86400,
    "w": 604800,
    "y": 365 * 86400,
}
_UNIT_WORDS = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hr": "h", "hour": "h"}
_UNIT_WORDS |= {"day": "d", "week": "w", "yr": "y", "year": "y"}
_BYTES = {"": 1}
_BYTES |= {unit: 1000**power for power, unit in enumerate("kmgtp", 1)}
_BYTES |= {f"{unit}i": 1024**power for power, unit in enumerate("kmgtp", 1)}
# Nobody means so few bytes. As a cap, such a number would empty the store.
SMALLEST_BARE_SIZE = 10_000
_QUANTITY = r"([0-9]{1,15}(?:\.[0-9]+)?|\.[0-9]+)\s*([a-z]*)\s*"


def clean(text: str) -> str:
    """Drop what `.env` files and mounted secrets add: a byte order mark, spaces and quotes."""
    text = text.lstrip("\ufeff").strip()
    if len(text) >= 2 and text[0] + text[-1] in ('""', "''", "\u201c\u201d"):
        text = text[1:-1].strip()
    return text


def did_you_mean(word: str, known: Iterable[str]) -> str:
    match = nearest(word, known)
    return f" (did you mean {match}?)" if match else ""


def nearest(word: str, known: Iterable[str]) -> str | None:
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0.6)
    return matches[0] if matches else None


def text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise ValueError(f"expected text, got {type(value).__name__}")
    return clean(value)


def absolute_path(value: object) -> str:
    """It is absolute so that it names the same file after a change of directory."""
    return os.path.abspath(os.path.expanduser(text(value)))


def names(value: object) -> tuple[str, ...]:
    """Names between commas or spaces, or a collection of names."""
    items = value if isinstance(value, list | tuple | set | frozenset) else [value]
    return tuple(
        sorted({name for item in items for name in re.split(r"[,;\s]+", text(item))} - {""})
    )


def packages(value: object) -> tuple[str, ...]:
    """The names by which packages are imported. pip's spelling with hyphens is taken too."""
    found = sorted({name.replace("-", "_") for name in names(value)})
    for name in found:
        if not name.isidentifier():
            raise ValueError(f"{name!r} is not the name of a top-level package")
    return tuple(found)


def log_destination(value: object) -> str:
    """A standard stream or a file. A switch stands for stderr, or for no log."""
    word = str(value) if isinstance(value, int) else text(value)
    with contextlib.suppress(ValueError):
        return "stderr" if boolean(word or "off") else ""
    return word.lower() if word.lower() in ("stderr", "stdout") else file_path(word)


def file_path(value: object) -> str:
    if not text(value).isprintable():
        raise ValueError("it holds a control character")
    return absolute_path(value) if text(value) else ""


def boolean(value: object) -> bool:
    word = clean(str(value)).lower()
    if word in ("1", "true", "yes", "y", "on"):
        return True
    if word in ("0", "false", "no", "n", "off"):
        return False
    raise ValueError(f"{word!r} is neither on (1, true, yes, on) nor off (0, false, no, off)")


def switch_or_check(value: object) -> str:
    if clean(str(value)).lower() == "check":
        return "check"
    try:
        return "on" if boolean(value) else "off"
    except ValueError as error:
        raise ValueError(f"{error}, nor check") from None


def fraction(value: object) -> float:
    """Parse a number from 0 to 1, or a percentage. On is 1, and off is 0."""
    word = clean(str(value)).lower()
    with contextlib.suppress(ValueError):
        return float(boolean(word))
    with contextlib.suppress(ValueError):
        share = float(word[:-1]) / 100 if word.endswith("%") else float(word)
        if 0 <= share <= 1:
            return share
    raise ValueError(f"{word!r} is not on, off, or a fraction from 0 to 1, such as 0.01 or 1%")


def seconds(value: object) -> float:
    if isinstance(value, timedelta):
        total = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        total = value
    else:
        if re.search(r"[0-9]\s*M\b", text(value)):
            raise ValueError(f"{value!r} could mean minutes (m) or months (count them in d)")
        total = _seconds_in(text(value).lower())
    if not 0 < total <= _MAX_SECONDS:
        raise ValueError(f"{value!r} must be more than 0 and at most 100 years")
    return float(total)


def _seconds_in(written: str) -> float:
    parts = [
        (float(number), _UNIT_WORDS.get(unit.removesuffix("s"), unit))
        for number, unit in re.findall(_QUANTITY, written)
    ]
    understood = re.sub(_QUANTITY, "", written) == "" and all(
        unit in _SECONDS and (unit or len(parts) == 1) for _, unit in parts
    )
    if not parts or not understood:
        raise ValueError(f"{written!r} is not a duration such as 3600, 90s, 30m, 12h or 7d")
    return sum(number * _SECONDS[unit] for number, unit in parts)


def seconds_or_off(value: object) -> float:
    off = re.fullmatch(r"[0.:]+\s*[a-z]*|false|no|off|never", clean(str(value)).lower())
    return 0.0 if off else seconds(value)


def lifetime(value: object) -> int | None:
    """Whole seconds, or None for `never`."""
    if isinstance(value, str) and clean(value).lower() == "never":
        return None
    try:
        return math.ceil(seconds(value))
    except ValueError as error:
        raise ValueError(f"{error}; for no expiry, write never") from None


def size(value: object) -> int:
    written = clean(str(value)).lower()
    match = re.fullmatch(_QUANTITY, written)
    unit = _BYTES.get(match[2].removesuffix("b")) if match else None
    if not match or unit is None or float(match[1]) * unit < 1:
        raise ValueError(f"{written!r} is not a size such as 500MB or 2GiB")
    if not match[2] and isinstance(value, str) and float(match[1]) < SMALLEST_BARE_SIZE:
        raise ValueError(f"{written!r} has no unit; write {written}GB, {written}MB or {written}B")
    return int(float(match[1]) * unit)


def mode(value: object) -> str:
    word = re.sub(r"[-_ ]", "", text(value).lower())
    if word in ("readonly", "ro"):
        return "read-only"
    if word in ("readwrite", "rw"):
        return "read-write"
    raise ValueError(f"{text(value)!r} is neither read-write nor read-only")


def secret(value: object) -> bytes:
    # Bytes are cleaned like text, so that one secret means the same in a file and a variable.
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    key = text(value).encode("utf-8", "surrogateescape")
    if len(key) < MIN_SECRET_BYTES:
        raise ValueError(
            f"a secret needs at least {MIN_SECRET_BYTES} bytes; make one with "
            "`cachekit secret FILE`"
        )
    # Random bytes may hold a NUL, which no variable of a child process can.
    return key.hex().encode() if b"\0" in key else key


def secret_in_file(value: object) -> bytes:
    try:
        with open(absolute_path(value), "rb") as file:
            content = file.read(65537)
    except OSError as error:
        # The path is not shown, since it may be the secret itself, put into the wrong variable.
        raise ValueError(f"the file cannot be read: {error.strerror}") from None
    if len(content) > 65536:
        raise ValueError("the file is over 64 kB, so it is not a secret")
    return secret(content)


def labels(value: object) -> dict[str, str]:
    if isinstance(value, Mapping):
        pairs = [(text(name), str(label)) for name, label in value.items()]
    else:
        items = [item.partition("=") for item in text(value).split(",") if item.strip()]
        if not all(equals for _, equals, _ in items):
            raise ValueError(f"{text(value)!r} is not a list such as model=llama,env=prod")
        pairs = [(clean(name), clean(label)) for name, _, label in items]
    if not all(name for name, _ in pairs):
        raise ValueError("a label has no name")
    if len(dict(pairs)) != len(set(pairs)):
        raise ValueError("one label has two values")
    if len(pairs) > 32 or any(len(escape(name + label)) > 200 for name, label in pairs):
        raise ValueError(
            "there may be 32 labels of 200 characters, where each byte that is not a letter, "
            "digit, '.', '_' or '-' counts as three"
        )
    return dict(pairs)
