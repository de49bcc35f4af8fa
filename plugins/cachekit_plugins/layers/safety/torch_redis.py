"""Keeps torch's own Redis client, which loads unsigned pickles, away from the store."""

from cachekit import Layer, Patches
from cachekit.provisional import without_torch_redis

PATCHES = Patches()
PATCHES.wrap("torch._inductor.remote_cache:create_cache")(without_torch_redis)
LAYER = Layer("torch_redis", patches=PATCHES)
