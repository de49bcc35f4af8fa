"""Hands passwords on to child processes, so that a dump of the environment does not show them.

They are encrypted with a one-time pad. The environment holds the result, and a private file the
pad. That file says nothing by itself, so it can stay for children that outlive their parent.
"""

import json
import os
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

VARIABLE = "CACHEKIT_WITHHELD"
MARK = "(withheld)"  # A variable that ends in this is a placeholder for its real value.


def withhold(values: Mapping[str, str], placeholders: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that carry `values`, with the `placeholders` in place of theirs."""
    if not placeholders:
        return dict(values)
    plain = json.dumps({name: values[name] for name in placeholders}).encode()
    pad = os.urandom(len(plain))
    with tempfile.NamedTemporaryFile(prefix="cachekit-pad-", delete=False) as file:
        file.write(pad)
    return {**values, **placeholders, VARIABLE: f"{_xor(plain, pad).hex()}:{file.name}"}


def reveal(environ: Mapping[str, str], unless: Collection[str] = ()) -> Mapping[str, str]:
    """Return the variables with their real values. It raises `ValueError` if those are lost."""
    names = [
        name
        for name, value in environ.items()
        if name.startswith("CACHEKIT_") and value.endswith(MARK) and name not in unless
    ]
    if not names:
        return environ
    encrypted, _, path = environ.get(VARIABLE, "").partition(":")
    try:
        values = json.loads(_xor(bytes.fromhex(encrypted), Path(path).read_bytes()))
        return {**environ, **{name: values[name] for name in names}}
    except (OSError, ValueError, KeyError):
        raise ValueError(
            f"{names[0]} was handed on by `enable()` for one user on one machine, and cannot be "
            "read here; use a secret_file or a password_file"
        ) from None


def _xor(data: bytes, pad: bytes) -> bytes:
    return bytes(left ^ right for left, right in zip(data, pad, strict=True))
