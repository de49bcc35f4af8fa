"""Dynamo's record of which sizes vary (PGO). It changes the graphs, so only where the user asks."""

import base64
from types import ModuleType
from typing import Any

from cachekit import Cache, Key, Layer, Seams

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


def _attach(cache: Cache, pgo: ModuleType, seams: Seams) -> None:
    def get_remote_cache(original: Any) -> _Profiles | None:
        return _Profiles(cache) if pgo.should_use_remote_dynamo_pgo_cache() else None

    seams.require(pgo, "should_use_remote_dynamo_pgo_cache")
    seams.wrap(pgo, "get_remote_cache", get_remote_cache)


LAYER = Layer("shape_profiles", {"torch._dynamo.pgo": _attach})
