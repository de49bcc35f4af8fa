"""Remembers what a package's namespaces and tables hold, and finds the entries that differ later.

Most containers never change, and are only checked for that. One that has changed is tracked entry
by entry from then on.
"""

import collections
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cachekit.patching.change_checks import ChangeCheck, state_of
from cachekit.patching.origins import has_user_code
from cachekit.patching.seams import ABSENT, without_patches

_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_TABLES = (dict, list, set, collections.defaultdict, collections.OrderedDict)
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")
_ORDER = "order"

# A path starts with the name of a module or a class, and goes on with the keys that lead down.
Path = tuple[Any, ...]


class Item(NamedTuple):
    """The last step of the path to something in a list or a set, which has no key."""

    position: int | None  # So many of a list's first items come before it.


class Change(NamedTuple):
    """An entry that differs from the snapshot. The value of one that was removed is `ABSENT`."""

    path: Path
    value: Any
    was: Any = ABSENT
    is_copy: bool = False  # An import has copied it from another place that was changed.


class Container(NamedTuple):
    """A dict, list or set, and where it was found."""

    contents: Any
    path: Path
    is_of_an_instance: bool = False


def _identity(value: Any) -> Any:
    """It holds no object alive, so that what torch drops from its caches is freed."""
    kind = type(value)
    return (kind, repr(value) if kind is float else value) if kind in _PLAIN else id(value)


def _entries(container: Any) -> dict[Any, tuple[Any, Any]]:
    """Each key and value, without our own patches, by a token that is safe to hash."""
    if isinstance(container, dict):
        pairs = [(key, without_patches(value)) for key, value in list(dict.items(container))]
        return {_identity(key): (key, value) for key, value in pairs if value is not ABSENT}
    entries: dict[Any, tuple[Any, Any]] = {}
    repeats: collections.Counter[Any] = collections.Counter()
    for value in map(without_patches, list(container)):
        repeats[token := _identity(value)] += 1
        entries[token, repeats[token]] = (value, value)
    return entries


class _Tracked:
    """A container that has changed, with what the package itself has put into it."""

    def __init__(self, container: Container, first: Any) -> None:
        self.container, self.path, self._is_of_an_instance = container
        self._first = _entries(first)  # These are what imports have put there.
        self._expected = {token: _identity(value) for token, (_, value) in self._first.items()}
        self._seen: object = None
        self._differing: list[Any] = []
        self._by_the_program: set[Any] = set()
        self._copies: set[Any] = set()
        self._inner: dict[Any, _Tracked] = {}

    def suspect(self, key: Any, *, is_copy: bool) -> None:
        """Take an entry that was there from the start for a change."""
        token = _identity(key) if isinstance(self.container, dict) else (_identity(key), 1)
        self._expected.pop(token, None)
        self._first.pop(token, None)
        self._by_the_program.add(token)
        self._copies.update([token] if is_copy else ())
        self._seen = None

    def refresh(self, *, by_the_program: bool) -> None:
        seen = state_of(self.container, is_of_an_instance=self._is_of_an_instance)
        if seen != self._seen:
            self._seen = seen
            self._compare(by_the_program)
        if by_the_program:
            self._by_the_program = set(self._differing)
        for inner in self._inner.values():
            inner.refresh(by_the_program=by_the_program)

    def accept(self, *, is_import: bool) -> None:
        """Take what has changed since the program last ran for the package's own doing."""
        new = [token for token in self._differing if token not in self._by_the_program]
        entries = _entries(self.container) if new else {}
        for token in new:
            if token == _ORDER:
                self._expected = {t: self._expected[t] for t in entries if t in self._expected}
            elif token not in entries:
                self._expected.pop(token, None)
                self._first.pop(token, None)
            elif not has_user_code(entries[token][1]):
                self._expected[token] = _identity(entries[token][1])
                self._first.update({token: entries[token]} if is_import else {})
        if new:
            self._compare(False)
        for inner in self._inner.values():
            inner.accept(is_import=is_import)

    def changes(self) -> Iterator[Change]:
        entries = _entries(self.container) if self._differing else {}
        for token in self._differing:
            is_the_programs = token in self._by_the_program
            key, was = self._first.get(token, (None, ABSENT))
            if token == _ORDER:
                if is_the_programs:
                    yield Change((*self.path, _ORDER), list(self.container))
            elif token not in entries:
                if is_the_programs:
                    yield Change((*self.path, key), ABSENT, was)
            elif is_the_programs or has_user_code(entries[token][1]):
                path = (*self.path, self._step(token, entries))
                yield Change(path, entries[token][1], was, token in self._copies)
        for inner in self._inner.values():
            yield from inner.changes()

    def _step(self, token: Any, entries: dict[Any, tuple[Any, Any]]) -> Any:
        if isinstance(self.container, dict):
            return entries[token][0]
        before = list(entries)[: list(entries).index(token)]
        is_ordered = isinstance(self.container, list)
        return Item(sum(other in self._first for other in before) if is_ordered else None)

    def _compare(self, by_the_program: bool) -> None:
        entries, expected = _entries(self.container), self._expected
        # To clear what compiles have left behind is to go back to the state of a new process.
        for token in [token for token in expected.keys() - entries if token not in self._first]:
            del expected[token]
        differing = [token for token in expected if token not in entries]
        inner = {}
        for token, (key, value) in entries.items():
            known = self._inner.get(token)
            if type(value) is types.ModuleType and value.__name__ == f"{self.path[0]}.{key}":
                continue  # Python binds a submodule in its package when the import has ended.
            if known and known.container is value:
                inner[token] = known
            elif expected.get(token) == _identity(value):
                continue
            elif token in self._first and _identity(self._first[token][1]) == _identity(value):
                expected[token] = _identity(value)
            elif type(value) in _TABLES and self._may_hold_a_new_table(token, by_the_program):
                # Its entries count one by one, since the package may add its own to them.
                inner[token] = _Tracked(Container(value, (*self.path, key)), ())
                expected.pop(token, None)
            else:
                differing.append(token)
        if isinstance(self.container, list):
            kept = [token for token in entries if token in expected]
            differing += [_ORDER] if kept != [t for t in expected if t in entries] else []
        self._differing, self._inner = differing, inner

    def _may_hold_a_new_table(self, token: Any, by_the_program: bool) -> bool:
        is_added_to_a_table = len(self.path) > 1 and token not in self._expected
        is_the_packages = not by_the_program and token not in self._by_the_program
        return isinstance(self.container, dict) and (is_added_to_a_table or is_the_packages)


def _copy(container: Any) -> Any:
    if isinstance(container, dict):
        return dict.copy(container) if type(container) is dict else dict(dict.items(container))
    return list(container)


def _is_as_copied(container: Any, copy: Any) -> bool:
    now, then = (
        [*dict.keys(it), *dict.values(it)] if isinstance(it, dict) else it
        for it in (container, copy)
    )
    return len(now) == len(then) and all(map(operator.is_, now, then))


class Snapshot:
    """The containers and the functions of one package."""

    def __init__(self) -> None:
        self._check = ChangeCheck()
        self._tracked: list[_Tracked] = []
        # For each part of a function: the functions that have it, and what they had.
        self._parts: dict[str, tuple[list[Any], list[Any]]] = {
            part: ([], []) for part in _FUNCTION_PARTS
        }

    def add(self, container: Container) -> None:
        contents, _, is_of_an_instance = container
        self._check.add(contents, (container, _copy(contents)), is_of_an_instance=is_of_an_instance)

    def add_suspect(self, container: Container, keys: list[tuple[Any, bool]]) -> None:
        """Add a container in which some entries are changes already, and maybe copies."""
        self._tracked.append(tracked := _Tracked(container, container.contents))
        for key, is_copy in keys:
            tracked.suspect(key, is_copy=is_copy)

    def add_functions(self, functions: list[Any]) -> None:
        for part, (owners, values) in self._parts.items():
            read: Callable[[Any], Any] = operator.attrgetter(part)
            owners += (having := list(filter(read, functions)))
            values += map(read, having)

    def refresh(self, *, by_the_program: bool) -> None:
        """Look again. Unless it is `by_the_program`, what is new counts only if it is foreign."""
        for container, copy in self._check.take_changed():
            if _is_as_copied(container.contents, copy):
                self.add(container)
            else:
                self._tracked.append(_Tracked(container, copy))
        for tracked in self._tracked:
            tracked.refresh(by_the_program=by_the_program)

    def accept(self, *, is_import: bool) -> None:
        for tracked in self._tracked:
            tracked.accept(is_import=is_import)

    def changes(self) -> Iterator[Change]:
        """What differed at the last `refresh`."""
        for tracked in self._tracked:
            yield from tracked.changes()

    def edited_functions(self) -> Iterator[Change]:
        for part, (owners, values) in self._parts.items():
            read = operator.attrgetter(part)
            if not all(map(operator.is_, map(read, owners), values)):
                for function, value in zip(owners, values, strict=True):
                    if read(function) is not value:
                        name = f"{function.__globals__.get('__name__')}.{function.__qualname__}"
                        yield Change((name, part), read(function))
