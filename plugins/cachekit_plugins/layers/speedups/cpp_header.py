"""Leaves out the precompiled header when only a few kernels of a known model have to be built.

The header costs as much as parsing it in a few kernels does, and an empty machine has none.
"""

import glob
import os
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams
from cachekit_plugins.layers.cpp.build_queue import BuildQueue

_MOST_ROUNDS_WITHOUT_HEADER = 2  # They are counted over the whole process.


def _attach(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    builds = cache.state(BuildQueue)

    def get_uncompiled_header(original: Any, cls: Any, device: str) -> Any:
        few = builds.starting and builds.rounds <= _MOST_ROUNDS_WITHOUT_HEADER
        on_disk = os.path.join(glob.escape(codecache._HEADER_DIR), "*.[gp]ch")
        if few and builds.some_hit and not glob.glob(on_disk):
            return None
        return original(cls, device)

    seams.require(codecache, "_HEADER_DIR")
    loader = codecache.CppPythonBindingsCodeCache
    seams.wrap(loader, "_get_uncompiled_header", get_uncompiled_header)


LAYER = Layer("cpp_header", {"torch._inductor.codecache": _attach})
