"""Turns a layer off on a release of its package that it has not been tried with."""

import sys
from collections.abc import Callable, Sequence

from cachekit import SeamMismatch


def require_known(name: str, version: str, known: Sequence[str]) -> None:
    """Each of the `known` is a major and a minor number."""
    if ".".join(version.split(".")[:2]) not in known:
        raise SeamMismatch(f"the layer knows {name} {', '.join(known)}, and this is {version}")


def check(package: str, *known: str) -> Callable[..., None]:
    """Return a function for a layer's `attach`."""
    return lambda *_: require_known(package, str(sys.modules[package].__version__), known)
