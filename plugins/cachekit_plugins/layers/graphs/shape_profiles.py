"""Dynamo's record of which sizes vary (PGO). It changes the graphs, so only where the user asks."""

import base64
from types import ModuleType
from typing import Any

from cachekit import Cache, Key, Kind, Layer

PROFILE = Kind("pgo", ("torch", "gpu"), None, is_gated=False, is_explained=False)
LAYER = Layer("shape_profiles", kinds=[PROFILE])
_FILE = "profile.pickle"


class _Profiles:
    """Offers the cache to Dynamo through the interface of torch's `RemoteCache`."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def get(self, name: str) -> dict[str, str] | None:
        key = self._key(name)
        data = key and self._cache.load(key, lambda files: files[_FILE], mutable=True)
        return {"data": base64.b64encode(data).decode()} if data else None

    def put(self, name: str, value: dict[str, str]) -> None:
        if key := self._key(name):
            self._cache.save(key, lambda: {_FILE: base64.b64decode(value["data"])}, 0.0)

    def _key(self, name: str) -> Key | None:
        return self._cache.key("pgo", name, lambda: [name])


@LAYER.wrap("torch._dynamo.pgo:get_remote_cache", requires="should_use_remote_dynamo_pgo_cache")
def _get_remote_cache(cache: Cache, pgo: ModuleType, original: Any) -> _Profiles | None:
    """Keeps the profiles in the store."""
    return _Profiles(cache) if pgo.should_use_remote_dynamo_pgo_cache() else None
