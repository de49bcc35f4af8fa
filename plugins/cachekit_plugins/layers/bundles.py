"""Repairs the Triton kernels that come back inside a graph entry, from any store or archive."""

import os
from types import ModuleType
from typing import Any

from cachekit import Cache, EntryError, Layer
from cachekit.seams import Seams
from cachekit_plugins import folders
from cachekit_plugins.handles.autotuners import repair_bundled


def _attach(cache: Cache, triton_bundler: ModuleType, seams: Seams) -> None:
    seams.require(triton_bundler, "triton_cache_dir")
    seams.set(folders, "signer", cache.signer)

    def read_and_emit(original: Any, bundle: Any) -> Any:
        unpacked = []
        for kernel in bundle.kernel_artifacts:
            names = [kernel.kernel_hash, *(file.filename for file in kernel.artifacts)]
            if any(name in ("", ".", "..") or os.path.basename(name) != name for name in names):
                raise EntryError("a file name in the graph's Triton bundle is a path")
            folder = os.path.join(triton_bundler.triton_cache_dir(kernel.device), names[0])
            folders.distrust(folder)  # torch leaves a folder that is not empty as it is.
            if not os.path.isdir(folder) or not os.listdir(folder):
                unpacked.append(folder)
        try:
            return original(bundle)
        finally:
            for folder in filter(os.path.isdir, unpacked):
                folders.mark_fetched(folder)

    def load_autotuners(original: Any, cls: Any, static_autotuners: Any) -> Any:
        for autotuner in static_autotuners or ():
            repair_bundled(autotuner.kernel)
        return original(cls, static_autotuners)

    seams.wrap(triton_bundler.TritonBundler, "read_and_emit", read_and_emit)
    seams.wrap(triton_bundler.TritonBundler, "load_autotuners", load_autotuners)


LAYER = Layer("bundles", {"torch._inductor.triton_bundler": _attach})
