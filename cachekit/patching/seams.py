"""The one way in which cachekit changes another package: checked first, and undoable."""

import functools
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from cachekit.errors import CachekitError

ABSENT = object()
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)

Call = Callable[..., Any]


class SeamMismatch(CachekitError):
    """A private name of torch or Triton is gone, or takes other arguments."""


class PassThrough(CachekitError):
    """The base of errors that a wrapper raises on purpose, for its caller to handle."""


class Seams:
    """The patches of one layer. `on_failure` hears of a wrapper that has failed by itself."""

    def __init__(
        self, on_failure: Callable[[Exception], None] = lambda _: None, *, strict: bool = False
    ) -> None:
        self._on_failure = on_failure
        self._passed_on = CachekitError if strict else PassThrough
        self._undo: list[Callable[[], object]] = []
        self._active = True
        self.declared: list[Any] = []  # `Patches.attach` lists what it is given here.

    def require(self, owner: object, *names: str) -> None:
        """Raise `SeamMismatch` unless `owner` has each of these attributes."""
        for name in names:
            if inspect.getattr_static(owner, name, ABSENT) is ABSENT:
                raise SeamMismatch(f"{_name_of(owner)} has no {name}")

    def wrap(self, owner: object, name: str, wrapper: Call) -> None:
        """Send calls of `owner.name(...)` to `wrapper(original, ...)`.

        The wrapper's own parameters state what it expects: after `original`, they must match the
        target's by name and order. It may end in `*args, **kwargs` to pass on the rest.

        If the wrapper's own code raises, the caller gets the outcome of its last call of
        `original`, which is called only if the wrapper had not got that far. For a call whose
        result would not be a valid answer, use `original.__wrapped__`.
        """
        self.require(owner, name)
        patch = _Patch.of(owner, name)
        _check_parameters(patch.original, wrapper, f"{_name_of(owner)}.{name}")
        link = functools.partial(self._call, wrapper)
        patch.add(link)
        self.on_undo(lambda: patch.remove(link))

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute until the layer is turned off."""
        self.on_undo(_replace(owner, name, value))

    def on_undo(self, cleanup: Callable[[], object]) -> None:
        """Call `cleanup` when the layer is turned off."""
        self._undo.append(cleanup)

    def undo(self) -> None:
        """Take back every patch, the latest first."""
        self._active = False
        while self._undo:
            self._undo.pop()()

    def _call(self, wrapper: Call, original: Call, /, *args: Any, **kwargs: Any) -> Any:
        if not self._active:  # An outer wrapper has deferred this call until after `undo`.
            return original(*args, **kwargs)
        upstream = _Upstream(original)
        try:
            return wrapper(upstream, *args, **kwargs)
        except Exception as error:
            is_upstreams = upstream.error is not None and upstream.error in (error, error.__cause__)
            if is_upstreams or isinstance(error, self._passed_on):
                raise
            failure, result, upstream_error = error, upstream.result, upstream.error
        finally:
            upstream.result, upstream.error = ABSENT, None  # The wrapper may have kept `upstream`.
        if result is ABSENT and upstream_error is None:
            result = original(*args, **kwargs)  # If this fails too, the wrapper was not to blame.
        self._on_failure(failure)
        if upstream_error:
            raise upstream_error
        return result


class _Upstream:
    """The `original` that a wrapper is given. It remembers how its last call ended."""

    def __init__(self, function: Call) -> None:
        self.__wrapped__ = function
        self.result: Any = ABSENT
        self.error: Exception | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            result = self.__wrapped__(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise
        self.result, self.error = result, None
        return result


class _Patch:
    """The one function that replaces a target, however many wrappers come and go.

    A module that has copied it by `from x import f` therefore always reaches the current wrappers,
    even after the cache was turned off and on again.
    """

    def __init__(self, owner: object, name: str, original: Call) -> None:
        self.original = self._outermost = original
        self._owner, self._name = owner, name
        self._links: list[Call] = []
        self._restore: Callable[[], None] = lambda: None

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return self._outermost(*args, **kwargs)

        self._function = patched
        _functions_replace[patched] = original

    @classmethod
    def of(cls, owner: object, name: str) -> "_Patch":
        raw = inspect.getattr_static(owner, name)
        current = raw.__func__ if isinstance(raw, staticmethod | classmethod) else raw
        patch = _patches.get((id(owner), name))
        # Otherwise somebody else has replaced the target, and we go around their function.
        if patch is None or not (current is patch._function or current is patch.original):
            patch = _patches[id(owner), name] = cls(owner, name, current)
        return patch

    def add(self, link: Call) -> None:
        raw = inspect.getattr_static(self._owner, self._name)
        is_descriptor = isinstance(raw, staticmethod | classmethod)
        if (raw.__func__ if is_descriptor else raw) is not self._function:
            value = type(raw)(self._function) if is_descriptor else self._function
            self._restore = _replace(self._owner, self._name, value)
            self._rebind(self.original, self._function)
        self._chain([*self._links, link])

    def remove(self, link: Call) -> None:
        self._chain([other for other in self._links if other is not link])
        if not self._links:
            self._restore()
            self._rebind(self._function, self.original)

    def _chain(self, links: list[Call]) -> None:
        outermost = self.original
        for link in links:
            outermost = functools.partial(link, outermost)
        self._links, self._outermost = links, outermost

    def _rebind(self, old: Call, new: Call) -> None:
        """Reach the copies that the target's package has made by `from module import name`."""
        if not inspect.ismodule(self._owner):
            return
        package = self._owner.__name__.partition(".")[0]
        start = f"{package}."
        for name in [package, *(name for name in list(sys.modules) if name.startswith(start))]:
            module = sys.modules.get(name)
            if type(module) is type(sys) and vars(module).get(self._name) is old:
                setattr(module, self._name, new)


# A patch lives for as long as its target or some module holds its function.
_patches: weakref.WeakValueDictionary[tuple[int, str], _Patch] = weakref.WeakValueDictionary()


# These say what each of our patches has taken the place of.
_functions_replace: weakref.WeakKeyDictionary[object, object] = weakref.WeakKeyDictionary()
_others_replace: dict[int, tuple[object, object]] = {}


def without_patches(value: object) -> Any:
    """What would stand in the place of `value` without cachekit. It may be `ABSENT`."""
    while True:
        if type(value) is types.FunctionType and value in _functions_replace:
            value = _functions_replace[value]
        elif id(value) in _others_replace:
            value = _others_replace[id(value)][1]
        else:
            return value


def _replace(owner: object, name: str, value: object) -> Callable[[], None]:
    """Set an attribute, and return a function that restores it unless it has changed again."""
    previous = vars(owner).get(name, ABSENT)
    if type(value) is types.FunctionType:
        _functions_replace[value] = previous
    elif isinstance(owner, type | types.ModuleType) and not isinstance(value, int | str | None):
        _others_replace[id(value)] = (value, previous)
    setattr(owner, name, value)

    def restore() -> None:
        if vars(owner).get(name) is not value:
            return
        if previous is ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, previous)

    return restore


def _check_parameters(target: Callable[..., Any], wrapper: Callable[..., Any], label: str) -> None:
    found = list(inspect.signature(target).parameters)
    wanted = list(inspect.signature(wrapper).parameters.values())[1:]
    expected = [parameter.name for parameter in wanted if parameter.kind not in _VARIADIC]
    takes_the_rest = len(expected) < len(wanted)
    if (found[: len(expected)] if takes_the_rest else found) != expected:
        raise SeamMismatch(f"{label} takes ({', '.join(found)}), not ({', '.join(expected)})")


def _name_of(owner: object) -> str:
    return str(getattr(owner, "__qualname__", None) or getattr(owner, "__name__", owner))
