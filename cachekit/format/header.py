"""What an entry says about itself."""

import os
import platform
import socket
import sys
import time
import uuid
from collections.abc import Mapping
from typing import Any

from cachekit.util.version import __version__

_LONGEST_GUARDS = 16 * 1024
# This tells processes apart where containers give them all the same process id.
_IMPORT = uuid.uuid4().hex[:8]


def versions() -> dict[str, str]:
    found = {"cachekit": __version__, "python": platform.python_version()}
    for package in ("torch", "triton"):
        if version := getattr(sys.modules.get(package), "__version__", None):
            found[package] = str(version)
    return found


def program() -> str:
    """The name of the script or module that runs. Its arguments may hold secrets."""
    module = getattr(getattr(sys.modules.get("__main__"), "__spec__", None), "name", None)
    return str(module or os.path.basename(sys.argv[0] if sys.argv else ""))[:200]


def process() -> str:
    return f"{_IMPORT}.{os.getpid()}"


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
    return {
        "key": key,
        "kind": kind,
        "name": name[:200],
        "family": family,
        **({"guards": guards} if 0 < len(guards) <= _LONGEST_GUARDS else {}),
        "producer": socket.gethostname(),
        "created": time.time(),
        "compile_seconds": max(0.0, float(compile_seconds)),
        "versions": versions(),
        "program": program(),
        "process": process(),
        "facts": dict(facts or {}),
        "labels": dict(labels or {}),
        "stripped": dict(stripped or {}),
    }
