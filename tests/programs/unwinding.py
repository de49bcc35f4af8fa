"""Forks while it holds a lease. The child leaves through `sys.exit`, and so through the scope."""

import os
import sys

import redis
from probe import report

import cachekit
from cachekit import runtime

cachekit.enable(sys.argv[1])
cache, client = runtime._process.cache, redis.Redis.from_url(sys.argv[1], protocol=2)
key = cache.key("test", "example", lambda: ["example"])
with cache.leases.scope():
    cache.leases.try_acquire(key, stage=cachekit.Stage.COMPILING)
    if (child := os.fork()) == 0:
        sys.exit()
    os.waitpid(child, 0)
    cachekit.flush()
    held = {"after the child": bool(client.exists(key.hint("lease")))}
cachekit.flush()
report(held={**held, "after the parent": bool(client.exists(key.hint("lease")))})
