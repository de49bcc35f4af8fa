"""The built-in rules for what cannot simply be pickled.

None of them imports torch or Triton to look at an object: types are matched by name. The rule
names, and the functions given as `finish`, are stored in entries, and so are part of the format.
"""

from collections.abc import Callable
from typing import Any

from cachekit import Token, hookimpl
from cachekit_plugins.handles import (
    autotuners,
    locks,
    records,
    refusals,
    tensors,
    triton_objects,
)
from cachekit_plugins.handles.matching import lineage

_BY_CLASS: dict[str, Callable[[Any], Token | None]] = {
    **refusals.STRIP,
    **locks.STRIP,
    **autotuners.STRIP,
    **triton_objects.STRIP,
    **tensors.STRIP,
}
_REHYDRATE: dict[str, Callable[[Any], object]] = {
    **locks.REHYDRATE,
    **autotuners.REHYDRATE,
    **triton_objects.REHYDRATE,
    **tensors.REHYDRATE,
    **records.REHYDRATE,
}


@hookimpl
def cachekit_strip(obj: object) -> Token | None:
    cls: type = type(obj)
    for name in lineage(cls):
        if name in _BY_CLASS:
            return _BY_CLASS[name](obj)
    return records.strip(obj)


@hookimpl
def cachekit_rehydrate(token: Token) -> object | None:
    rehydrate = _REHYDRATE.get(token.rule)
    return rehydrate(token.data) if rehydrate else None


@hookimpl(tryfirst=True)
def cachekit_repair(kernel: Any) -> None:
    autotuners.repair_bundled(kernel)
