"""What vLLM has found out about a model's class. To find it out again, it imports itself anew."""

import os
import sys
from typing import Any

from cachekit import Cache, Claim, Files, Kind, Patches
from cachekit_plugins.common import folders
from cachekit_plugins.layers.vllm import release

PATCHES = Patches()
INFO = Kind("vllm_info", (), None, is_gated=False, is_explained=False)
_MODEL = "vllm.model_executor.models.registry:_LazyRegisteredModel"
_FILE = "modelinfo.json"


class _Claims(dict[tuple[str, str], Claim]):
    """What vLLM is finding out, by the file that it goes into and the module's hash."""


def _path(model: Any) -> str:
    return str(model._get_cache_dir() / model._get_cache_filename())


@PATCHES.wrap(f"{_MODEL}._load_modelinfo_from_cache")
def _load(cache: Cache, original: Any, self: Any, module_hash: str) -> Any:
    """Serves what this disk lacks."""

    def identify() -> list[str]:
        platform = type(sys.modules["vllm.platforms"].current_platform).__name__
        versions = (release.version(), sys.modules["transformers"].__version__)
        return [*versions, platform, self.module_name, self.class_name, module_hash]

    def restore(files: Files) -> Any:
        folders.write_file(_path(self), files[_FILE])
        return original(self, module_hash)

    info = original(self, module_hash)
    # vLLM hashes one file. Only for its own models does its version settle their base classes.
    if not self.module_name.startswith("vllm."):
        return info
    claim = cache.claim(INFO, self.class_name, identify, restore)
    if info is not None and claim.touch():
        return info
    if not claim.begin():
        cache.state(_Claims)[_path(self), module_hash] = claim
    return claim.value


@PATCHES.wrap(f"{_MODEL}._save_modelinfo_to_cache")
def _save(cache: Cache, original: Any, self: Any, mi: Any, module_hash: str) -> None:
    """Stores what vLLM has found out."""
    original(self, mi, module_hash)
    claim = cache.state(_Claims).pop((_path(self), module_hash), None)
    if claim and os.path.exists(_path(self)):
        claim.store(lambda: folders.read_files({_FILE: _path(self)}))
