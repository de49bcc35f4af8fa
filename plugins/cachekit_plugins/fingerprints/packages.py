"""A package by the bytes of its files, for code that is vouched for and not read."""

import functools
import importlib.metadata
import sys
from pathlib import Path

from cachekit import digest
from cachekit_plugins.fingerprints.toolchain import file_digest
from cachekit_plugins.fingerprints.unaccounted import Unaccounted


def _location(package: str) -> list[Path]:
    members = getattr(sys.modules.get(package), "__dict__", {})
    return [Path(path) for path in members.get("__path__") or [members.get("__file__")] if path]


@functools.cache
def digest_of(package: str) -> str:
    """It is taken once, since a process goes on with the code that it has imported."""
    if not (roots := _location(package)):
        raise Unaccounted(f"the package {package}, which has no files")
    files = [
        (path.relative_to(root.parent).as_posix(), path)
        for root in roots
        for path in ([root] if root.is_file() else sorted(root.rglob("*")))
        if path.is_file() and "__pycache__" not in path.parts[len(root.parts) :]
    ]
    return digest(*(f"{name} {file_digest(str(path))}" for name, path in files))


@functools.cache
def is_installed(package: str) -> bool:
    """Whether pip or its like has put it there, as opposed to its being a part of the program."""
    folders = [str(root.parent) for root in _location(package)]
    if any(Path(folder).name in ("site-packages", "dist-packages") for folder in folders):
        return True
    return any(importlib.metadata.distributions(name=package, path=[*folders, *sys.path]))
