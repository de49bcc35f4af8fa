"""Tells when a foreign function is first called, or a foreign object first read.

For as long as a tripwire is set, the function has other code, which reports the call, puts the real
code back and goes on with it. The function stays the same object, so this holds wherever it is
kept, and later calls cost nothing.
"""

import contextlib
import functools
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from cachekit import Seams

Listener = Callable[[object], None]

_HOOK = "the tripwire"
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_ITERABLE_COROUTINE
_lock = threading.RLock()


class _WatchedModule(types.ModuleType):
    """A module has this class while its tripwire is set."""

    def __getattribute__(self, name: str) -> Any:
        if not name.startswith("__"):  # Whatever goes through `sys.modules` asks for those.
            trip(self)
        return types.ModuleType.__getattribute__(self, name)


class _Wire:
    """The tripwire of one function or object."""

    def __init__(self, target: Any) -> None:
        self.target = target
        self.listeners: list[Listener] = []
        self.code = target.__code__ if type(target) is types.FunctionType else None
        self._trampoline = self.code and _trampoline(self.code, self)

    def set(self) -> None:
        if type(self.target) is types.ModuleType:
            self.target.__class__ = _WatchedModule
        elif self.code is None:
            _watch_reads(type(self.target))
        elif self.target.__code__ is self.code:
            self.target.__code__ = self._trampoline

    def lift(self) -> None:
        if type(self.target) is _WatchedModule:
            self.target.__class__ = types.ModuleType  # type: ignore[assignment]
        elif self.code is None:
            _unwatch_reads(type(self.target))
        elif self.target.__code__ is self._trampoline:
            self.target.__code__ = self.code

    def trip(self) -> Any:
        """Returns the target, as it was."""
        # Dynamo may be evaluating this thread's frames, and would compile the listeners.
        frames = sys.modules.get("torch._C._dynamo.eval_frame")
        callback = frames.set_eval_frame(None) if frames else None
        try:
            with _lock:
                listeners, self.listeners = self.listeners, []
                if _wires.get(id(self.target)) is self:
                    del _wires[id(self.target)]
                    self.lift()
            for listener in listeners:
                listener(self.target)
        finally:
            if frames:
                frames.set_eval_frame(callback)
        return self.target


_wires: dict[int, _Wire] = {}
_watched_classes: dict[type, tuple[int, Seams]] = {}


def listen(target: object, listener: Listener) -> None:
    """Call `listener(target)` once, just before the target is first called or read.

    It raises if the target cannot be watched.
    """
    with _lock:
        if id(target) not in _wires:
            (wire := _Wire(target)).set()
            _wires[id(target)] = wire
        _wires[id(target)].listeners.append(listener)


def stop_listening(listener: Listener) -> None:
    with _lock:
        for wire in list(_wires.values()):
            wire.listeners = [other for other in wire.listeners if other != listener]
            if not wire.listeners:
                del _wires[id(wire.target)]
                wire.lift()


def trip(target: object) -> None:
    """Report a use that is no call, such as Dynamo's tracing of a function."""
    if wire := _wires.get(id(target)):
        wire.trip()


def trip_objects() -> None:
    """Take every watched object for read, since Dynamo cannot trace through the tripwire of one."""
    for wire in list(_wires.values()):
        if wire.code is None:
            wire.trip()


def is_trampoline(code: types.CodeType) -> bool:
    return any(type(constant) is _Wire for constant in code.co_consts)


def real_code(function: types.FunctionType) -> types.CodeType:
    wire = _wires.get(id(function))
    return wire.code if wire and wire.code else function.__code__


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Show everything as it really is, as a guard has to remember it."""
    with _lock:
        wires = list(_wires.values())
        _wires.clear()
        for wire in wires:
            wire.lift()
    try:
        yield
    finally:
        with _lock:
            for wire in wires:
                if (newer := _wires.get(id(wire.target))) is not None:
                    newer.listeners += wire.listeners
                elif wire.listeners:
                    _wires[id(wire.target)] = wire
                    wire.set()


def _watch_reads(cls: type) -> None:
    count, seams = _watched_classes.get(cls) or (0, Seams())
    if not count:
        inherited: Any = cls.__getattribute__

        def __getattribute__(self: object, name: str) -> Any:
            if name != "__class__":  # `isinstance` asks for it.
                trip(self)
            return inherited(self, name)

        seams.set(cls, "__getattribute__", _skipped_by_dynamo(__getattribute__))
    _watched_classes[cls] = (count + 1, seams)


def _unwatch_reads(cls: type) -> None:
    count, seams = _watched_classes.pop(cls)
    if count > 1:
        _watched_classes[cls] = (count - 1, seams)
    else:
        seams.undo()


def _skipped_by_dynamo(function: Any) -> Any:
    if frames := sys.modules.get("torch._dynamo.eval_frame"):
        for code in (getattr(function, "__code__", function), _Wire.trip.__code__, trip.__code__):
            frames.skip_code(code)
    return function


def _trampoline(code: types.CodeType, wire: _Wire) -> types.CodeType:
    """It has the signature, the name and the place of `code`, which torch inspects."""
    if code.co_flags & _ASYNCHRONOUS:
        raise TypeError("a coroutine has no trampoline")
    has_rest, has_keywords = (
        bool(code.co_flags & flag) for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS)
    )
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    rest = [f"*{next(names)}"] if has_rest else []
    more = [f"**{next(names)}"] if has_keywords else []
    declared = [*positional, *(rest or ["*"] * bool(keywords)), *keywords, *more]
    if code.co_posonlyargcount:
        declared.insert(code.co_posonlyargcount, "/")
    passed = [*positional, *rest, *(f"{name}={name}" for name in keywords), *more]
    is_a_generator = bool(code.co_flags & inspect.CO_GENERATOR)
    made = _compiled(", ".join(declared), ", ".join(passed), code.co_freevars, is_a_generator)
    place = ("co_name", "co_qualname", "co_filename", "co_firstlineno")
    trampoline: types.CodeType = _skipped_by_dynamo(
        made.replace(
            co_consts=tuple(wire if constant == _HOOK else constant for constant in made.co_consts),
            **{name: getattr(code, name) for name in place if hasattr(code, name)},
        )
    )
    return trampoline


@functools.lru_cache(maxsize=1024)
def _compiled(declared: str, passed: str, free: tuple[str, ...], is_a_generator: bool) -> Any:
    call = f"{_HOOK!r}.trip()({passed})"
    source = (
        f"def outer({', '.join(free)}):\n"
        f" def trampoline({declared}):\n"
        f"  {'nonlocal ' + ', '.join(free) if free else 'pass'}\n"
        f"  return {f'(yield from {call})' if is_a_generator else call}\n"
        " return trampoline"
    )
    scope: dict[str, Any] = {"__name__": __name__}  # Code without a module counts as foreign.
    exec(source, scope)
    return scope["outer"](*free).__code__


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
