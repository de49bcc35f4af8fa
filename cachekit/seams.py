"""The one way in which cachekit changes another package: checked first, and undoable."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from cachekit.errors import CachekitError

_ABSENT = object()
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class SeamMismatch(CachekitError):
    """A private name of torch or Triton is gone, or takes other arguments."""


class Seams:
    """The patches of one layer. `on_failure` hears of a wrapper that has failed by itself."""

    def __init__(self, on_failure: Callable[[Exception], None] = lambda _: None) -> None:
        self._on_failure = on_failure
        self._undo: list[Callable[[], None]] = []
        self._active = True

    def require(self, owner: object, *names: str) -> None:
        for name in names:
            if inspect.getattr_static(owner, name, _ABSENT) is _ABSENT:
                raise SeamMismatch(f"{_name_of(owner)} has no {name}")

    def wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Send calls of `owner.name(...)` to `wrapper(original, ...)`.

        The wrapper's own parameters state what it expects: after `original`, they must match the
        target's by name and order. It may end in `*args, **kwargs` to pass on the rest.

        If the wrapper's own code raises anything but a `CachekitError`, the call is made again
        without it: upstream may have changed behind a signature that still fits.
        """
        self.require(owner, name)
        raw = inspect.getattr_static(owner, name)
        descriptor = type(raw) if isinstance(raw, staticmethod | classmethod) else None
        original = raw.__func__ if descriptor else raw
        _check_parameters(original, wrapper, f"{_name_of(owner)}.{name}")

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if not self._active:  # Somebody kept a reference, or has wrapped it in turn.
                return original(*args, **kwargs)
            return self._call(wrapper, original, args, kwargs)

        self.set(owner, name, descriptor(patched) if descriptor else patched)
        if inspect.ismodule(owner):
            self._rebind(owner.__name__.partition(".")[0], name, raw, patched)

    def set(self, owner: object, name: str, value: object) -> None:
        previous = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def undo() -> None:
            if vars(owner).get(name) is not value:
                return
            if previous is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, previous)

        self._undo.append(undo)

    def undo(self) -> None:
        self._active = False
        while self._undo:
            self._undo.pop()()

    def _call(self, wrapper: Any, original: Any, args: Any, kwargs: Any) -> Any:
        upstream_failed = False

        def upstream(*args: Any, **kwargs: Any) -> Any:
            nonlocal upstream_failed
            try:
                return original(*args, **kwargs)
            except Exception:
                upstream_failed = True
                raise

        try:
            return wrapper(upstream, *args, **kwargs)
        except Exception as error:
            if upstream_failed or isinstance(error, CachekitError):
                raise
            failure = error
        result = original(*args, **kwargs)  # If this fails too, the wrapper was not to blame.
        self._on_failure(failure)
        return result

    def _rebind(self, package: str, name: str, original: object, patched: object) -> None:
        """Reach the copies made by `from module import name`."""
        start = f"{package}."
        for module_name in [package, *(one for one in list(sys.modules) if one.startswith(start))]:
            module = sys.modules.get(module_name)
            if type(module) is type(sys) and vars(module).get(name) is original:
                self.set(module, name, patched)


def _check_parameters(target: Callable[..., Any], wrapper: Callable[..., Any], label: str) -> None:
    found = list(inspect.signature(target).parameters)
    wanted = list(inspect.signature(wrapper).parameters.values())[1:]
    expected = [parameter.name for parameter in wanted if parameter.kind not in _VARIADIC]
    takes_the_rest = len(expected) < len(wanted)
    if (found[: len(expected)] if takes_the_rest else found) != expected:
        raise SeamMismatch(f"{label} takes ({', '.join(found)}), not ({', '.join(expected)})")


def _name_of(owner: object) -> str:
    return str(getattr(owner, "__qualname__", None) or getattr(owner, "__name__", owner))
