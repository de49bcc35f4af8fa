"""Lookups that end with the entry, or with the lease to make it. Call them in a lease scope."""

from __future__ import annotations

import contextvars
import functools
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from cachekit.api.cache import Stage
from cachekit.engine.leases import LeaseBusy
from cachekit.format.entry import Files
from cachekit.format.key import Key
from cachekit.util.messages import describe
from cachekit.util.reasons import Miss

if TYPE_CHECKING:
    from cachekit.engine.session import Session

T = TypeVar("T")
_HOLDERS = 2
_NEARBY_SECONDS = 0.005


def look_and_acquire(session: Session, key: Key, stage: Stage, look: Callable[[], object]) -> None:
    """Asks for the lease during the look, so that a lone job waits for one round trip, not two.

    A holder's release follows its upload by several round trips. Where the store is near, or our
    two requests were far apart, both may have fallen between them, and we look once more.
    """
    acquire = functools.partial(session.leases.try_acquire, key, stage=stage)
    asking = threading.Thread(target=contextvars.copy_context().run, args=[acquire], daemon=True)
    asking.start()
    started = time.monotonic()
    try:
        found = look()
        round_trip = time.monotonic() - started
    finally:
        asking.join()
    is_in_doubt = round_trip < _NEARBY_SECONDS or time.monotonic() - started > 2 * round_trip
    if not found and is_in_doubt:
        look()


def load_binary(
    session: Session, key: Key, restore: Callable[[Files], T], *, expect_miss: bool
) -> T | None:
    """Like `Cache.load`, with a lease. A scope that is not blocking makes it raise `LeaseBusy`."""
    with session.lookup(key.kind) as lookup:
        look = functools.partial(lookup.find, key)
        if expect_miss:
            look_and_acquire(session, key, Stage.BUILDING, look)
        else:
            look()
        if lookup.entry is None and lookup.reason is Miss.ABSENT:
            try:
                session.leases.wait_or_acquire(key, look, stage=Stage.BUILDING, holders=_HOLDERS)
            except LeaseBusy:
                lookup.reason = None  # It is counted when the caller comes back for it.
                raise
        try:
            return restore(lookup.entry.files) if lookup.entry else None
        except Exception as error:  # noqa: BLE001 - the caller builds it instead
            lookup.reject(Miss.UNLOADABLE, describe(error))
    return None


def load_measurement(
    session: Session, key: Key, restore: Callable[[Files], T], stage: Stage
) -> T | None:
    """Call this before a benchmark whose key has missed. That miss is not counted again."""
    restored: list[T] = []
    with session.lookup(key.kind) as lookup:

        def look() -> bool:
            if found := lookup.find(key, mutable=True):
                try:
                    restored.append(restore(found.files))
                except Exception:  # noqa: BLE001 - the first lookup has reported this entry
                    lookup.miss(Miss.UNLOADABLE)
            return bool(restored)

        look_and_acquire(session, key, stage, look)
        if not restored:
            session.leases.wait_or_acquire(key, look, stage=stage, holders=_HOLDERS)
        lookup.reason = None
    return restored[0] if restored else None
