"""The files that a build has read or looked for, and whether this machine has the same."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from cachekit_plugins.layers.native import contents
from cachekit_plugins.layers.native.folder_names import FolderNames

PRESENT, ABSENT = "present", "absent"
PRECOMPILED = ".gch"
_LIBRARY = re.compile(r"\.(a|so[.\d]*)$")


def files_in(folder: str) -> frozenset[str]:
    """GCC takes a folder of precompiled headers in place of one, so that counts as a file."""
    try:
        with os.scandir(folder) as items:
            return frozenset(
                item.name for item in items if item.is_file() or item.name.endswith(PRECOMPILED)
            )
    except OSError:
        return frozenset()


@dataclass
class Inputs:
    """All paths in it are portable.

    `files` has a digest, or for a file that was only looked for `PRESENT` or `ABSENT`. Each of the
    `searches` has folders, and names that were looked for in them: what `files` lacks was absent.
    `places` has the real path of each file whose path is a part of what the program does.
    """

    files: dict[str, str] = field(default_factory=dict)
    searches: list[tuple[list[str], list[str]]] = field(default_factory=list)
    places: dict[str, str] = field(default_factory=dict)

    @classmethod
    def merge(cls, parts: Iterable["Inputs"]) -> "Inputs":
        merged, searches = cls(), dict[tuple[str, ...], set[str]]()
        for part in parts:
            for name, state in part.files.items():
                if merged.files.get(name, PRESENT) == PRESENT:
                    merged.files[name] = state
            for folders, names in part.searches:
                searches.setdefault(tuple(folders), set()).update(names)
            merged.places |= part.places
        merged.searches = [(list(folders), sorted(names)) for folders, names in searches.items()]
        return merged

    @classmethod
    def decode(cls, text: str | bytes) -> "Inputs":
        return cls(**json.loads(text))

    def encode(self) -> str:
        return json.dumps(vars(self), sort_keys=True)

    def digests(self) -> Iterator[tuple[str, str]]:
        return (item for item in self.files.items() if item[1] not in (PRESENT, ABSENT))

    def difference(self, names: FolderNames) -> str | None:
        """Say what this machine has otherwise, or return None if a build would read the same."""
        cause = self._difference(names)
        return cause and cause.replace("/./", "/")

    def _difference(self, names: FolderNames) -> str | None:
        listing = functools.cache(files_in)
        for name, place in self.places.items():
            if names.path(name) != place:
                return f"{names.path(name)} was built as {place}, and its path is in the code"
        for name in self.found(names, listing):
            if name not in self.files:
                return f"{names.path(name)} is new"
        for name, state in self.files.items():
            folder, base = os.path.split(path := names.path(name))
            if (base in listing(folder)) != (state != ABSENT):
                return f"{path} is new" if state == ABSENT else f"{path} is gone"
            if base + PRECOMPILED in listing(folder):
                return f"{path}{PRECOMPILED} is new"
            if state not in (PRESENT, ABSENT) and contents.of(path) != state:
                return f"{path} differs"
        return self._difference_behind_links(names)

    def _difference_behind_links(self, names: FolderNames) -> str | None:
        """GCC knows a system header by its real path if that is shorter, and looks beside that."""
        paths = {name: names.path(name) for name, _ in self.digests() if not _LIBRARY.search(name)}
        moved = {
            (os.path.dirname(name), os.path.dirname(real))
            for name, path in paths.items()
            if os.path.islink(path) and len(real := os.path.realpath(path)) < len(path)
        }
        for folder, target in moved:
            for name in (name for name in self.files if name.startswith(f"{folder}/")):
                path, state = target + name[len(folder) :], self.files[name]
                if state != PRESENT and contents.of(path) not in (None, state):
                    return f"{path} differs"
        return None

    def found(self, names: FolderNames, listing: Callable[[str], frozenset[str]]) -> Iterator[str]:
        for folders, wanted in self.searches:
            by_folder: dict[str, set[str]] = {}
            for name in wanted:
                inside, slash, base = name.rpartition("/")
                by_folder.setdefault(inside + slash, set()).update([base, base + PRECOMPILED])
            for folder in folders:
                for inside, bases in by_folder.items():
                    there = bases & listing(f"{names.path(folder)}/{inside}".rstrip("/"))
                    yield from (f"{folder}/{inside}{base}" for base in there)
