"""What vLLM has found out about a model's class. To find it out again, it imports itself anew."""

import os
import sys
import time
from types import ModuleType
from typing import Any

from cachekit import Cache, Files, Key, Seams
from cachekit_plugins.common import folders, switches
from cachekit_plugins.layers.vllm import release

_FILE = "modelinfo.json"


def _key(cache: Cache, model: Any, module_hash: str) -> Key | None:
    # vLLM hashes one file. Only for its own models does its version settle their base classes.
    if not model.module_name.startswith("vllm.") or switches.caches_disabled():
        return None

    def identify() -> list[str]:
        platform = type(sys.modules["vllm.platforms"].current_platform).__name__
        versions = (release.version(), sys.modules["transformers"].__version__)
        return [*versions, platform, model.module_name, model.class_name, module_hash]

    return cache.key("vllm_info", model.class_name, identify)


def _path(model: Any) -> str:
    return str(model._get_cache_dir() / model._get_cache_filename())


def attach(cache: Cache, registry: ModuleType, seams: Seams) -> None:
    release.require_known()
    missed_at: dict[Key, float] = {}

    def load(original: Any, self: Any, module_hash: str) -> Any:
        info, key = original(self, module_hash), _key(cache, self, module_hash)
        if key is None:
            return info
        if info is not None:
            cache.touch(key)
            return info

        def restore(files: Files) -> Any:
            folders.write_file(_path(self), files[_FILE])
            return original(self, module_hash)

        missed_at[key] = time.monotonic()
        return cache.load(key, restore)

    def save(original: Any, self: Any, mi: Any, module_hash: str) -> None:
        original(self, mi, module_hash)
        if (key := _key(cache, self, module_hash)) in missed_at and os.path.exists(_path(self)):
            seconds = time.monotonic() - missed_at.pop(key)
            cache.save(key, lambda: folders.read_files({_FILE: _path(self)}), seconds)

    model_class = registry._LazyRegisteredModel
    seams.require(model_class, "_get_cache_dir", "_get_cache_filename")
    seams.wrap(model_class, "_load_modelinfo_from_cache", load)
    seams.wrap(model_class, "_save_modelinfo_to_cache", save)
