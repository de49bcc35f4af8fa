"""Remembers what a package's namespaces and tables hold, and finds the entries that differ later.

Most containers never change, and are only checked for that. One that has changed is tracked entry
by entry from then on.
"""

import collections
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cachekit.patching.change_checks import ChangeCheck, state_of
from cachekit.patching.origins import has_user_code
from cachekit.patching.seams import ABSENT, without_patches

_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_TABLES = (dict, list, set, collections.defaultdict, collections.OrderedDict)
_FUNCTION_PARTS = ("__code__", "__defaults__", "__kwdefaults__")
CELL, KERNEL_SOURCE = "cell_contents", "_src"
_ORDER = object()  # This is the token of a change in the order of a list.

# A path starts with the name of a module or a class, and goes on with the keys that lead down.
Path = tuple[Any, ...]


class Item(NamedTuple):
    """The last step of the path to something in a list or a set, which has no key."""

    # In a list, this is the number of original items that come before this one.
    position: int | None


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


def _is_the_same(value: Any, other: Any) -> bool:
    is_plain = type(value) is type(other) and type(value) in _PLAIN
    return value is other or (is_plain and repr(value) == repr(other))


def _is_rebound(change: Change) -> bool:
    was = change.was
    return was is not ABSENT and (callable(was) or type(was) in (classmethod, staticmethod))


def _token(key: Any) -> Any:
    """It stands for a key without running its `__hash__`, or keeping it alive."""
    return key if type(key) in _PLAIN else (id(key),)


def _entries(container: Any) -> dict[Any, tuple[Any, Any]]:
    """Each key and value by a token. An item of a list or a set is its own key."""
    if isinstance(container, dict):
        items = list(dict.items(container))
        return {item[0] if type(item[0]) is str else _token(item[0]): item for item in items}
    entries: dict[Any, tuple[Any, Any]] = {}
    repeats: collections.Counter[Any] = collections.Counter()
    for value in list(container):
        repeats[token := _token(value)] += 1
        entries[token, repeats[token]] = (value, value)
    return entries


class _Tracked:
    """A container that has changed, with what the package itself has put into it."""

    def __init__(self, container: Container, first: Any) -> None:
        self.container, self.path, self._is_of_an_instance = container
        self._first = _entries(first)  # These are what imports have put there.
        # Only the ids are kept of the rest, so that what torch drops from its caches is freed.
        self._expected = {token: id(value) for token, (_, value) in self._first.items()}
        self._seen: object = None
        self._differing: dict[Any, Change] = {}
        self._by_the_program: set[Any] = set()
        self._copies: set[Any] = set()
        self._inner: dict[Any, _Tracked] = {}

    def suspect(self, key: Any, *, is_copy: bool) -> None:
        """Take an entry that was there from the start for a change."""
        token = _token(key) if isinstance(self.container, dict) else (_token(key), 1)
        self._expected.pop(token, None)
        self._first.pop(token, None)
        self._by_the_program.add(token)
        self._copies.update([token] if is_copy else ())

    def refresh(self, *, by_the_program: bool) -> None:
        seen = state_of(self.container, is_of_an_instance=self._is_of_an_instance)
        if seen != self._seen:
            self._seen = seen
            self._compare(by_the_program)
        if by_the_program:
            self._by_the_program = set(self._differing)
        for inner in self._inner.values():
            inner.refresh(by_the_program=by_the_program)

    def accept(self, *, is_import: bool, is_over: bool) -> None:
        """Take what has changed since the program last ran for the package's own doing.

        By the time that a compile `is_over`, torch has put back each function that it had rebound.
        """
        for token in [token for token in self._differing if token not in self._by_the_program]:
            change = self._differing[token]
            if is_over and _is_rebound(change):
                self._by_the_program.add(token)
                continue
            if token is _ORDER:
                kept = (it for it in _entries(self.container) if it in self._expected)
                self._expected = {it: self._expected[it] for it in kept}
            elif change.value is ABSENT:
                del self._expected[token], self._first[token]
            elif has_user_code(change.value):
                continue
            else:
                self._expected[token] = id(change.value)
                self._first.update({token: (change.path[-1], change.value)} if is_import else {})
            del self._differing[token]
        for inner in self._inner.values():
            inner.accept(is_import=is_import, is_over=is_over)

    def changes(self, with_unsettled: bool) -> Iterator[Change]:
        for token, change in self._differing.items():
            if (
                token in self._by_the_program
                or (token is not _ORDER and has_user_code(change.value))
                or (with_unsettled and _is_rebound(change))
            ):
                yield change
        for inner in self._inner.values():
            yield from inner.changes(with_unsettled)

    def _compare(self, by_the_program: bool) -> None:
        entries, expected, first = _entries(self.container), self._expected, self._first
        differing, inner = {}, {}
        for token in [it for it, (_, value) in entries.items() if expected.get(it) != id(value)]:
            key, value = entries[token][0], without_patches(entries[token][1])
            was = without_patches(first[token][1]) if token in first else ABSENT
            known = self._inner.get(token)
            if known and known.container is value:
                inner[token] = known
            elif _is_the_same(value, was) or expected.get(token) == id(value):
                continue
            elif len(self.path) == 1 and value is sys.modules.get(f"{self.path[0]}.{key}", ABSENT):
                continue  # Python binds a submodule in its package when the import has ended.
            elif type(value) in _TABLES and self._may_hold_a_new_table(token, by_the_program):
                # Its entries count one by one, since the package may add its own to them.
                inner[token] = _Tracked(Container(value, (*self.path, key)), ())
            else:
                path = (*self.path, self._step(token, entries))
                differing[token] = Change(path, value, was, token in self._copies)
        for token in expected.keys() - entries:
            was = without_patches(first[token][1]) if token in first else ABSENT
            # Removing an entry that a compile added restores the state of a new process, so it is
            # no change.
            if was is ABSENT:
                del expected[token]
            else:
                key = first[token][0] if isinstance(self.container, dict) else ("without", was)
                differing[token] = Change((*self.path, key), ABSENT, was)
        if isinstance(self.container, list):
            kept = [token for token in entries if token in expected]
            if kept != [token for token in expected if token in entries]:
                differing[_ORDER] = Change((*self.path, "order"), list(self.container))
        self._differing, self._inner = differing, inner

    def _step(self, token: Any, entries: dict[Any, tuple[Any, Any]]) -> Any:
        if isinstance(self.container, dict):
            return entries[token][0]
        if isinstance(self.container, set):
            return Item(None)
        return Item(sum(it in self._first for it in itertools.takewhile(token.__ne__, entries)))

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
            part: ([], []) for part in (*_FUNCTION_PARTS, CELL, KERNEL_SOURCE)
        }

    def add(self, container: Container) -> None:
        contents, _, is_of_an_instance = container
        self._check.add(contents, (container, _copy(contents)), is_of_an_instance=is_of_an_instance)

    def add_suspect(self, container: Container, keys: list[tuple[Any, bool]]) -> None:
        """Add a container in which some entries are changes already, and maybe copies."""
        self._tracked.append(tracked := _Tracked(container, container.contents))
        for key, is_copy in keys:
            tracked.suspect(key, is_copy=is_copy)

    def add_functions(self, functions: list[Any], parts: tuple[str, ...] = _FUNCTION_PARTS) -> None:
        """A cell that holds a function, or a Triton kernel, is added with the part that it has."""
        for part in parts:
            owners, values = self._parts[part]
            read: Callable[[Any], Any] = operator.attrgetter(part)
            owners += (having := list(filter(read, functions)))
            values += map(read, having)
            for it in having if part == "__kwdefaults__" else ():  # It can be edited in place.
                name = f"{it.__globals__.get('__name__')}.{it.__qualname__}"
                self.add(Container(it.__kwdefaults__, (name,)))

    def refresh(self, *, by_the_program: bool) -> None:
        """Look again. Unless it is `by_the_program`, what is new counts only if it is foreign."""
        for container, copy in self._check.take_changed():
            if _is_as_copied(container.contents, copy):
                self.add(container)
            else:
                self._tracked.append(_Tracked(container, copy))
        for tracked in self._tracked:
            tracked.refresh(by_the_program=by_the_program)

    def accept(self, *, is_import: bool, is_over: bool = False) -> None:
        for tracked in self._tracked:
            tracked.accept(is_import=is_import, is_over=is_over)

    def changes(self, *, with_unsettled: bool = False) -> Iterator[Change]:
        """What differed at the last `refresh`."""
        for tracked in self._tracked:
            yield from tracked.changes(with_unsettled)

    def edited_functions(self) -> Iterator[Change]:
        for part, (owners, values) in self._parts.items():
            read = operator.attrgetter(part)
            if not all(map(operator.is_, map(read, owners), values)):
                for owner, value in zip(owners, values, strict=True):
                    if read(owner) is not value:
                        function = value if part == CELL else owner
                        function = function.fn if part == KERNEL_SOURCE else function
                        name = f"{function.__globals__.get('__name__')}.{function.__qualname__}"
                        yield Change((name, part), read(owner))
