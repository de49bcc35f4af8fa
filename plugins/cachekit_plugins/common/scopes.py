"""Lease scopes for work that looks up its own entries from deep inside torch or Triton."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from cachekit import Cache


@contextlib.contextmanager
def flagged(cache: Cache, flag: ContextVar[bool]) -> Iterator[None]:
    """Open a lease scope. `flag` tells the lookups inside it that a miss is followed by work."""
    reset = flag.set(True)
    try:
        with cache.leases.scope():
            yield
    finally:
        flag.reset(reset)
