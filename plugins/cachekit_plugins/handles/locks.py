"""Locks, found by type: each is made anew, unlocked."""

import threading
from typing import Any

from cachekit import Token

LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))

STRIP = {
    "_thread:lock": lambda _: Token("lock"),
    "_thread:RLock": lambda _: Token("rlock"),
    "threading:_RLock": lambda _: Token("rlock"),
}
REHYDRATE = {"lock": lambda _: threading.Lock(), "rlock": lambda _: threading.RLock()}


def held_by(obj: object) -> dict[str, Any]:
    return {name: value for name, value in vars(obj).items() if isinstance(value, LOCK_TYPES)}
