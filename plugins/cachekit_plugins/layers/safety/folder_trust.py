"""Keeps a signed job from using Triton folders that a job without its secret has fetched into."""

import os
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, PassThrough, Seams
from cachekit_plugins.common import folders


class UnsafeBundle(PassThrough):
    """A graph's bundle would be unpacked outside Triton's folder. The graph is compiled instead."""


def _attach_triton(cache: Cache, triton_cache: ModuleType, seams: Seams) -> None:
    def init(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        folders.distrust(self.cache_dir, cache.signer)

    seams.wrap(triton_cache.FileCacheManager, "__init__", init)


def _attach_bundler(cache: Cache, triton_bundler: ModuleType, seams: Seams) -> None:
    def read_and_emit(original: Any, bundle: Any) -> Any:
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

    seams.require(triton_bundler, "triton_cache_dir")
    seams.wrap(triton_bundler.TritonBundler, "read_and_emit", read_and_emit)


LAYER = Layer(
    "folder_trust",
    {"triton.runtime.cache": _attach_triton, "torch._inductor.triton_bundler": _attach_bundler},
)
