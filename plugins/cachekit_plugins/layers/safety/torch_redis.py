"""Keeps torch's own Redis client, which loads unsigned pickles, away from the store."""

from cachekit import Layer
from cachekit.provisional import without_torch_redis

LAYER = Layer("torch_redis")
LAYER.wrap("torch._inductor.remote_cache:create_cache")(without_torch_redis)
