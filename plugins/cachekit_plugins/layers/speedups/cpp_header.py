"""Leaves out the precompiled header when only a few kernels of a known model have to be built.

The header costs as much as parsing it in a few kernels does, and an empty machine has none.
"""

import glob
import os
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer
from cachekit_plugins.layers.cpp.build_queue import BuildQueue

LAYER = Layer("cpp_header")
_MOST_ROUNDS_WITHOUT_HEADER = 2  # They are counted over the whole process.


@LAYER.wrap(
    "torch._inductor.codecache:CppPythonBindingsCodeCache._get_uncompiled_header",
    requires="_HEADER_DIR",
)
def _get_header(cache: Cache, codecache: ModuleType, original: Any, cls: Any, device: str) -> Any:
    """Builds no precompiled header for just a few kernels."""
    builds = cache.state(BuildQueue)
    few = builds.starting and builds.rounds <= _MOST_ROUNDS_WITHOUT_HEADER
    on_disk = os.path.join(glob.escape(codecache._HEADER_DIR), "*.[gp]ch")
    return None if few and builds.some_hit and not glob.glob(on_disk) else original(cls, device)
