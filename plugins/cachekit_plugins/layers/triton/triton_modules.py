"""The C modules that Triton builds with gcc: its driver, and up to Triton 3.6 its launchers."""

import ctypes
import functools
import os
import sysconfig
import time
from types import ModuleType
from typing import Any

from cachekit import Cache, Files, Key, Layer, Seams, digest, provisional
from cachekit_plugins.common import folders
from cachekit_plugins.layers.triton.triton_files import serves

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


def _attach_manager(cache: Cache, triton_cache: ModuleType, seams: Seams) -> None:
    suffix = sysconfig.get_config_var("EXT_SUFFIX")

    def key_for(manager: Any, filename: str) -> Key | None:
        name = filename.removesuffix(suffix)
        if name == filename or name not in _MODULES or not serves(manager):
            return None
        identity = getattr(manager, "cachekit_identity", manager.key)
        return cache.key("triton_module", name, lambda: (identity, filename), identity)

    def get_file(original: Any, self: Any, filename: str) -> Any:
        path = original(self, filename)
        key = key_for(self, filename)
        if key is None:
            return path
        self.cachekit_started = time.monotonic()
        if path is not None:
            cache.touch(key)
            return path
        path = cache.load(key, functools.partial(_install, self.cache_dir, cache.signer, filename))
        if path is None:
            provisional.require_warm(cache, key)
        return path

    def put(original: Any, self: Any, data: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
        path = original(self, data, filename, *args, **kwargs)
        if hasattr(self, "cachekit_started") and (key := key_for(self, filename)):
            cache.save(key, lambda: {filename: data}, time.monotonic() - self.cachekit_started)
        return path

    seams.wrap(triton_cache.FileCacheManager, "get_file", get_file)
    seams.wrap(triton_cache.FileCacheManager, "put", put)


def _attach_build(cache: Cache, build: ModuleType, seams: Seams) -> None:
    if not hasattr(build, "_get_cache_manager"):  # Before Triton 3.8, its key has no paths in it.
        return

    def get_cache_manager(original: Any, src: bytes, config: dict[str, Any]) -> Any:
        manager = original(src, config)
        # The folders only locate Triton's own headers and the driver, which is linked by name.
        portable = sorted(item for item in config.items() if not item[0].endswith("_dirs"))
        manager.cachekit_identity = digest(src, repr(portable))
        return manager

    seams.wrap(build, "_get_cache_manager", get_cache_manager)


LAYER = Layer(
    "triton_modules",
    {"triton.runtime.cache": _attach_manager, "triton.runtime.build": _attach_build},
    needs=("triton_files",),
)
