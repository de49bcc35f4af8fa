"""Leaves out the precompiled header when only a few kernels of a known model have to be built.

The header costs as much as parsing it in a few kernels does, and an empty machine has none. To
know how many kernels have missed, their builds start together, when the first one is needed.
"""

import glob
import os
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer
from cachekit.seams import Seams

# Over the whole process. In one round, each compile thread builds one kernel.
_MOST_ROUNDS_WITHOUT_HEADER = 2


class _Builds(threading.local):
    def __init__(self) -> None:
        self.queued: list[Callable[[], object]] = []
        self.starting = 0
        self.rounds = 0
        self.some_hit = False


_builds = _Builds()


def note_hit() -> None:
    _builds.some_hit = True


def queue_build(start: Callable[[], object]) -> None:
    _builds.queued.append(start)


def start_builds() -> None:
    from torch._inductor.async_compile import get_compile_threads

    queued, _builds.queued = _builds.queued, []
    _builds.rounds += -(-len(queued) // max(get_compile_threads(), 1))
    _builds.starting += 1
    try:
        for start in queued:
            start()
    finally:
        _builds.starting -= 1


def _attach(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    def get_uncompiled_header(original: Any, cls: Any, device: str) -> Any:
        few = _builds.starting and _builds.rounds <= _MOST_ROUNDS_WITHOUT_HEADER
        on_disk = os.path.join(glob.escape(codecache._HEADER_DIR), "*.[gp]ch")
        if few and _builds.some_hit and not glob.glob(on_disk):
            return None
        return original(cls, device)

    seams.require(codecache, "_HEADER_DIR")
    loader = codecache.CppPythonBindingsCodeCache
    seams.wrap(loader, "_get_uncompiled_header", get_uncompiled_header)


LAYER = Layer("cpp_header", {"torch._inductor.codecache": _attach})
