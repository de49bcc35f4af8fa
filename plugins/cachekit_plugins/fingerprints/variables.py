"""Sees which environment variables foreign code reads, whatever way it comes by their names."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from types import FrameType
from typing import Any

from cachekit import Seams, digest
from cachekit_plugins.common.context import setting

# It is told the asker's package, and the variable, or None if it goes through all of them.
Listener = Callable[[str, str | None], None]
_PASS_IT_ON = ("os", "posixpath", "collections.abc", "_collections_abc", __name__)

_listeners: list[Listener] = []
_patches = [Seams()]
_is_ours: ContextVar[bool] = ContextVar("cachekit_own_variable_read", default=False)


def _digest_of(value: str | None) -> str:
    """A variable may hold a secret, so only a digest of it is stored."""
    return digest(repr(value))[:24]


class Reads:
    """The variables that were read, with the values that they had when this was made."""

    def __init__(self) -> None:
        with unseen():
            self._before = dict(os.environ)
        self._names: set[str] = set()
        self.copied_by: set[str] = set()

    def note(self, package: str, name: str | None) -> None:
        if name is None:
            self.copied_by.add(package)
        else:
            self._names.add(name)

    def digests(self) -> dict[str, str]:
        return {name: _digest_of(self._before.get(name)) for name in sorted(self._names)}


def first_changed(digests: Mapping[str, str]) -> str | None:
    changed = (name for name, then in digests.items() if _digest_of(os.environ.get(name)) != then)
    return next(changed, None)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    with setting(_is_ours, True):
        yield


def listen(listener: Listener) -> None:
    _listeners.append(listener)
    if len(_listeners) == 1:
        _patch()


def stop_listening(listener: Listener) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    if not _listeners:
        _patches[0].undo()


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Let Dynamo see `os.environ` as it is, since it traces its methods."""
    _patches[0].undo()
    try:
        yield
    finally:
        if _listeners:
            _patch()


def _tell(name: str | None) -> None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") in _PASS_IT_ON:
        frame = frame.f_back
    if frame and not _is_ours.get():
        for listener in list(_listeners):
            listener(str(frame.f_globals.get("__name__")).partition(".")[0], name)


def _patch() -> None:
    _patches[0].undo()
    environ = type(os.environ)
    get, go_through = environ.__getitem__, environ.__iter__

    def __getitem__(self: Any, key: Any) -> Any:
        _tell(os.fsdecode(key))
        return get(self, key)

    def __iter__(self: Any) -> Any:
        _tell(None)
        return go_through(self)

    _patches[0] = patches = Seams()
    patches.set(environ, "__getitem__", __getitem__)
    patches.set(environ, "__iter__", __iter__)
