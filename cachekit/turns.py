"""Lookups that end with the entry, or with the turn to make it. Each is called in a lease scope."""

from __future__ import annotations

import contextvars
import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from cachekit.entry import Files
from cachekit.key import Key
from cachekit.lease import Stage, Taken
from cachekit.messages import describe
from cachekit.reasons import Miss

if TYPE_CHECKING:
    from cachekit.cache import Cache

T = TypeVar("T")
_HOLDERS = 2


def load_binary(
    cache: Cache, key: Key, restore: Callable[[Files], T], *, expect_miss: bool
) -> T | None:
    """As `Cache.load`. It raises `Taken` in a scope that would rather do something else than wait.

    Where a miss is expected, the lease is asked for during the lookup, so a lone job does not wait
    for it. In a rare race that costs a second build, whose result is the same.
    """
    claim = functools.partial(cache.leases.claim, key, stage=Stage.BUILDING)
    asking = threading.Thread(target=contextvars.copy_context().run, args=[claim], daemon=True)
    with cache.lookup(key.kind) as lookup:
        if expect_miss:
            asking.start()
        try:
            lookup.find(key)
        finally:
            if expect_miss:
                asking.join()
        if lookup.entry is None and lookup.reason is Miss.ABSENT:
            look = functools.partial(lookup.find, key)
            try:
                cache.leases.share(key, look, stage=Stage.BUILDING, holders=_HOLDERS, costly=False)
            except Taken:
                lookup.reason = None  # It is counted when the caller comes back for it.
                raise
        try:
            return restore(lookup.entry.files) if lookup.entry else None
        except Exception as error:  # noqa: BLE001 - the caller builds it instead
            lookup.reject(Miss.UNLOADABLE, describe(error))
    return None


def load_measurement(
    cache: Cache, key: Key, restore: Callable[[Files], T], stage: Stage
) -> T | None:
    """Just before a benchmark whose key has missed. That miss is not counted again.

    The lease comes before the look, since two measurements would give two winners.
    """
    restored: list[T] = []
    with cache.lookup(key.kind) as lookup:

        def look() -> bool:
            if found := lookup.find(key, mutable=True):
                try:
                    restored.append(restore(found.files))
                except Exception:  # noqa: BLE001 - the first lookup has reported this entry
                    lookup.miss(Miss.UNLOADABLE)
            return bool(restored)

        cache.leases.claim(key, stage=stage)
        if not look():
            cache.leases.share(key, look, stage=stage, holders=_HOLDERS)
        lookup.reason = None
    return restored[0] if restored else None
