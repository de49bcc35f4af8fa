"""The C modules that Triton builds with gcc: its driver, and up to Triton 3.6 its launchers."""

import ctypes
import functools
import os
import sysconfig
from typing import Any

from cachekit import Cache, Files, Kind, Layer, digest
from cachekit_plugins.common import folders
from cachekit_plugins.layers.triton.triton_files import serves

_TOPICS = ("platform", "triton", "c_compiler")
MODULE = Kind("triton_module", _TOPICS, None, is_explained=False, is_for_gpu=True)
LAYER = Layer("triton_modules", kinds=[MODULE], needs=("triton_files",))
_SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
# Only Triton's own are cached, since another module may include headers that no key can see.
_MODULES = ("cuda_utils", "hip_utils", "__triton_launcher")


def _install(folder: str, signer: str, filename: str, files: Files) -> str:
    path = folders.write_kernel_files(folder, signer, {filename: files[filename]})[filename]
    try:
        # It is loaded now, so that a module which does not load is a miss and is built again.
        ctypes.CDLL(path)
    except OSError:
        os.unlink(path)
        raise
    return path


@LAYER.wrap("triton.runtime.cache:FileCacheManager.get_file")
def _get_file(cache: Cache, original: Any, self: Any, filename: str) -> Any:
    """Serves a module that this disk lacks."""
    path, name = original(self, filename), filename.removesuffix(_SUFFIX)
    if name == filename or name not in _MODULES or not serves(self):
        return path
    identity = getattr(self, "cachekit_identity", self.key)
    restore = functools.partial(_install, self.cache_dir, cache.signer, filename)
    claim = cache.claim(MODULE, name, lambda: (identity, filename), restore, subject=identity)
    if path is not None and claim.touch():
        return path
    if not claim.begin():
        self.cachekit_claims = {filename: claim}
    return claim.value


@LAYER.wrap("triton.runtime.cache:FileCacheManager.put")
def _put(original: Any, self: Any, data: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
    """Stores a module that has been built."""
    path = original(self, data, filename, *args, **kwargs)
    if claim := getattr(self, "cachekit_claims", {}).pop(filename, None):
        claim.store(lambda: {filename: data})
    return path


@LAYER.wrap(
    "triton.runtime.build:_get_cache_manager",
    when=lambda _, build: hasattr(build, "_get_cache_manager"),  # It came with Triton 3.8.
)
def _get_cache_manager(original: Any, src: bytes, config: dict[str, Any]) -> Any:
    """Names a module without the folders of this machine."""
    manager = original(src, config)
    # The folders only locate Triton's own headers and the driver, which is linked by name.
    portable = sorted(item for item in config.items() if not item[0].endswith("_dirs"))
    manager.cachekit_identity = digest(src, repr(portable))
    return manager
