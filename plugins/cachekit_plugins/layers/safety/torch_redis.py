"""Keeps torch's own Redis client, which loads unsigned pickles, away from the store."""

from cachekit import Layer
from cachekit.provisional import block_torch_redis

LAYER = Layer(
    "torch_redis",
    {"torch._inductor.remote_cache": lambda _, module, seams: block_torch_redis(module, seams)},
)
