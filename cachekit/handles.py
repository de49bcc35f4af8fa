"""Pickling in which hooks replace what cannot travel.

Pickle does the walk, so a handle is found at any depth, and shared references and cycles survive.
"""

import io
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

from cachekit.errors import CachekitError, Refused
from cachekit.util.messages import error_text

STATE_FILE = "state.pickle"
_PROTOCOL = 5
_signer: ContextVar[str] = ContextVar("cachekit_signer", default="")


@dataclass(frozen=True, eq=False)
class Token:
    """What is stored in place of a handle.

    `cachekit_rehydrate` makes the new object from `rule` and `data`. For an object that owns
    handles, `fields` are then set as its attributes, and last `finish(obj)` is called, which must
    be importable. Both `data` and `fields` are stripped in turn, and may hold further tokens; only
    `fields` may lead back to the object itself.
    """

    rule: str
    data: Any = None
    fields: dict[str, Any] | None = None
    finish: Callable[[Any], None] | None = None


class Rules(Protocol):
    """Turns handles into tokens and back. The plugin manager does that through the hooks."""

    def strip(self, obj: object) -> Token | None: ...

    def rehydrate(self, token: Token) -> object: ...


def strip(obj: object, rules: Rules) -> tuple[bytes, dict[str, int]]:
    """The pickle of `obj`, and how many handles each rule stripped. Raises `Refused`."""
    stream = io.BytesIO()
    pickler = _Stripper(stream, rules)
    try:
        pickler.dump(obj)
    except RecursionError:
        raise Refused(f"{type(obj).__name__} is nested too deeply to be stored") from None
    except Exception as error:
        cause = str(error) if isinstance(error, Refused) else error_text(error)
        raise Refused(f"{_path_to(pickler.current, obj, rules)}: {cause}") from error
    return stream.getvalue(), dict(pickler.stripped)


def rehydrate(state: bytes, rules: Rules, signer: str) -> Any:
    """Unpickle `state`, whose seal must have been checked under the secret that `signer` names."""
    reset = _signer.set(signer)
    try:
        return _Rehydrator(state, rules).load()
    finally:
        _signer.reset(reset)


def current_signer() -> str:
    """The signer of the object that this thread is rehydrating, for a rule that writes files."""
    return _signer.get()


# Stored pickles call the next two functions by name: they are part of the format.
def _make(rule: str, data: object) -> object:
    raise CachekitError("this pickle can be read only by cachekit.loads")


def _fill(obj: object, state: tuple[dict[str, Any], Callable[[Any], None] | None]) -> None:
    fields, finish = state
    if fields:
        vars(obj).update(fields)
    if finish:
        finish(obj)


class _Stripper(pickle.Pickler):
    """A pickler that stores a token in place of each handle."""

    def __init__(self, stream: io.BytesIO, rules: Rules) -> None:
        super().__init__(stream, _PROTOCOL)
        self._rules = rules
        self.stripped: Counter[str] = Counter()
        self.current: object = None  # Built-in containers never fail, so this is the culprit.

    def reducer_override(self, obj: object) -> Any:
        self.current = obj
        token = obj if isinstance(obj, Token) else self._rules.strip(obj)
        if token is None:
            return NotImplemented
        self.stripped[token.rule] += 1
        if token.fields is None and token.finish is None:
            return _make, (token.rule, token.data)
        return _make, (token.rule, token.data), (token.fields, token.finish), None, None, _fill


class _Rehydrator(pickle.Unpickler):
    """An unpickler that asks the rules for a new object for each token."""

    def __init__(self, state: bytes, rules: Rules) -> None:
        super().__init__(io.BytesIO(state))
        self._rules = rules

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _make.__name__):
            rules = self._rules
            return lambda rule, data: rules.rehydrate(Token(rule, data))
        return super().find_class(module, name)


def _path_to(culprit: object, root: object, rules: Rules) -> str:
    """The shortest path from `root` to the object that would not pickle."""
    queue = [(type(root).__name__, root)]
    seen = {id(root)}
    fallback = None
    for path, obj in queue:  # The queue also keeps each object alive, and so its id unique.
        if obj is culprit:
            return path
        # A `__getstate__` or a rule may hand out a new object each time it is asked.
        if fallback is None and type(obj) is type(culprit):
            fallback = path
        if len(queue) > 1_000_000:
            break
        for step, child in _children(obj, rules):
            if id(child) not in seen:
                seen.add(id(child))
                queue.append((path + step, child))
    return fallback or f"{queue[0][0]}.<a {type(culprit).__name__}>"


def _children(obj: object, rules: Rules) -> Iterator[tuple[str, object]]:
    if isinstance(obj, dict):
        for key, value in list(obj.items()):
            yield ".<a key>", key
            yield f"[{key!r:.60}]", value
    elif isinstance(obj, list | tuple | set | frozenset):
        names = getattr(obj, "_fields", None)
        for index, item in enumerate(list(obj)):
            yield (f".{names[index]}" if names else f"[{index}]"), item
    if type(obj).__module__ == "builtins" and not hasattr(obj, "__self__"):
        return
    try:
        token = obj if isinstance(obj, Token) else rules.strip(obj)
        if token is None:
            reduced: Any = obj.__reduce_ex__(_PROTOCOL)
            _, arguments, *rest = reduced
            state: Any = rest[0] if rest else None
        else:
            arguments, state = (token.data,), token.fields
    except Exception:  # noqa: BLE001 - what cannot be pickled has no stored fields
        return
    yield from (("", argument) for argument in arguments if not isinstance(argument, type))
    # The state is a tuple if the class has `__slots__`.
    for part in state if isinstance(state, tuple) else (state,):
        if isinstance(part, dict):
            yield from ((f".{name}", value) for name, value in list(part.items()))
        else:
            yield "", part
