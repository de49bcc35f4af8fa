"""What an entry says about itself."""

import platform
import socket
import sys
import time
from collections.abc import Mapping
from typing import Any

from cachekit.util.version import __version__

_LONGEST_GUARDS = 16 * 1024


def make_header(
    key: str,
    kind: str,
    name: str,
    *,
    compile_seconds: float = 0.0,
    family: str = "",
    guards: str = "",
    facts: Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
    stripped: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    versions = {"cachekit": __version__, "python": platform.python_version()}
    for package in ("torch", "triton"):
        if version := getattr(sys.modules.get(package), "__version__", None):
            versions[package] = str(version)
    return {
        "key": key,
        "kind": kind,
        "name": name[:200],
        "family": family,
        **({"guards": guards} if 0 < len(guards) <= _LONGEST_GUARDS else {}),
        "producer": socket.gethostname(),
        "created": time.time(),
        "compile_seconds": max(0.0, float(compile_seconds)),
        "versions": versions,
        "facts": dict(facts or {}),
        "labels": dict(labels or {}),
        "stripped": dict(stripped or {}),
    }
