"""Keeps a signed job from using Triton folders that a job without its secret has fetched into."""

import os
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, PassThrough
from cachekit_plugins.common import folders

LAYER = Layer("folder_trust")


class UnsafeBundle(PassThrough):
    """A graph's bundle would be unpacked outside Triton's folder. The graph is compiled instead."""


@LAYER.wrap("triton.runtime.cache:FileCacheManager.__init__")
def _init(cache: Cache, original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Empties a kernel's folder if a job without the secret has fetched into it."""
    original(self, *args, **kwargs)
    folders.distrust(self.cache_dir, cache.signer)


@LAYER.wrap(
    "torch._inductor.triton_bundler:TritonBundler.read_and_emit", requires="triton_cache_dir"
)
def _read_and_emit(cache: Cache, triton_bundler: ModuleType, original: Any, bundle: Any) -> Any:
    """Checks where a graph's kernels are unpacked, and marks their folders as fetched."""
    unpacked = []
    for kernel in bundle.kernel_artifacts:
        names = [kernel.kernel_hash, *(file.filename for file in kernel.artifacts)]
        if any(name in ("", ".", "..") or os.path.basename(name) != name for name in names):
            raise UnsafeBundle("a file name in the graph's Triton bundle is a path")
        folder = os.path.join(triton_bundler.triton_cache_dir(kernel.device), names[0])
        folders.distrust(folder, cache.signer)  # torch reuses any folder that is not empty.
        if not os.path.isdir(folder) or not os.listdir(folder):
            unpacked.append(folder)
    try:
        return original(bundle)
    finally:
        for folder in filter(os.path.isdir, unpacked):
            folders.mark_fetched(folder, cache.signer)
