"""The headers of torch that a piece of C++ includes. torch's own keys have only their names."""

import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterable

from cachekit import digest

# Conditions are not evaluated, so this finds more than a build reads, and never less.
_INCLUDE = re.compile(rb'include\s*[<"]([^>"\n]+)')


def included_by(*sources: str) -> str:
    names = {name.decode() for source in sources for name in _INCLUDE.findall(source.encode())}
    return _closure(tuple(sorted(names)))


@functools.cache
def _closure(names: tuple[str, ...]) -> str:
    queue, seen, digests = list(names), set(names), []
    for name in queue:
        if read := _read(name):
            digests += [name, read[0]]
            queue += (new := [other for other in read[1] if other not in seen])
            seen.update(new)
    return digest(*digests)[:16]


@functools.cache
def _read(name: str) -> tuple[str, Iterable[str]] | None:
    """A header's digest and what it may include, or None if it is not torch's."""
    try:
        with open(os.path.join(sys.modules["torch"].__path__[0], "include", name), "rb") as file:
            text = file.read()
    except OSError:
        return None
    named = [match.decode(errors="replace") for match in _INCLUDE.findall(text)]
    beside = [
        os.path.normpath(f"{os.path.dirname(name)}/{it}")
        for it in named
        if f'"{it}"'.encode() in text
    ]
    return hashlib.sha256(text).hexdigest(), dict.fromkeys([*named, *beside])
