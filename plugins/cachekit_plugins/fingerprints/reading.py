"""The fingerprint of one piece of foreign code, which goes only as far as the code has run.

A function that has not been called is a leaf. When it is about to be, it is *entered*: its code and
all that it names are added, with the functions among those as new leaves. So each object counts as
it was before the code could change it. A reader enters the same leaves, by their numbers, and runs
nothing.
"""

import functools
import os
import re
import sys
import types
from collections.abc import Iterator, Set
from typing import Any

from cachekit import digest
from cachekit_plugins.fingerprints import instances, libraries, packages, tripwires
from cachekit_plugins.fingerprints.code import Origin, Walker, fingerprint, members_of
from cachekit_plugins.fingerprints.live_objects import NATIVE_CALLABLES, closure_of
from cachekit_plugins.fingerprints.places import Places
from cachekit_plugins.fingerprints.toolchain import file_digest
from cachekit_plugins.fingerprints.unaccounted import Unaccounted

# Code that names one of these may depend on a function without calling it.
_LOOKS_INTO_FUNCTIONS = frozenset(("__code__", "__defaults__", "__kwdefaults__", "__closure__"))
# A node's stack trace has this machine's paths and line numbers, which are in no key.
_STACK_TRACE = "stack_trace"
_PATH = re.compile(r"""(^|["'\s])/[^/\s]+/""")
_METHODS = (staticmethod, classmethod)


def _module_of(obj: object) -> str:
    kind = type(obj)
    if kind is types.FunctionType:
        return libraries.module_of(obj)  # type: ignore[arg-type]
    if issubclass(kind, types.ModuleType):
        return str(vars(obj).get("__name__"))
    return str((obj if issubclass(kind, type | types.BuiltinFunctionType) else kind).__module__)


def _is_plain_python(cls: type) -> bool:
    """Whether each read of an instance's state goes through `__getattribute__`."""
    return not libraries.is_library(str(cls.__module__)) and not any(
        map(libraries.is_native, cls.__mro__[:-1])
    )


def _methods_of(cls: type) -> Iterator[Any]:
    for base in cls.__mro__:
        for member in members_of(base).values():
            function = member.__func__ if type(member) in _METHODS else member
            if type(function) is types.FunctionType and not libraries.is_library_function(function):
                yield function


class Reading(Walker):
    """One root of the inventory. What it cannot read matters only once some leaf is entered."""

    def __init__(
        self, root: object, vouched: Set[str], places: Places, in_the_key: Set[str]
    ) -> None:
        """Of the `vouched` packages, those `in_the_key` need not have their files read."""
        super().__init__(places.filed)
        self._replaced = places.replaced
        self.vouched = vouched
        self.leaves: dict[int, Any] = {}  # By their numbers.
        self.steps: list[tuple[int, str]] = []  # Each leaf that was entered, and the digest then.
        self.packages: set[str] = set()  # These have had a function entered.
        self.reads_variables = False
        self._counted_packages: set[str] = set()
        self._in_the_key = in_the_key
        self._obstacle = ""
        self._has_entered = False
        self.walk([root])
        self.surface = super().digest()

    def triggers_of(self, leaf: Any, *, with_reads: bool) -> list[Any]:
        """The tripwires that stand for a use of the leaf. An object's own is set `with_reads`."""
        if type(leaf) is types.FunctionType:
            return [leaf]
        if type(leaf) is functools.partial:
            return [leaf.func]
        return [*_methods_of(type(leaf)), *([leaf] if with_reads else [])]

    def enter(self, number: int) -> None:
        leaf, self._has_entered = self.leaves.pop(number), True
        self.origin = Origin(_module_of(leaf.func if type(leaf) is functools.partial else leaf))
        self.walk(self._entered(number, leaf))
        self.steps.append((number, super().digest()[:8]))

    def enter_all(self) -> None:
        while self.leaves and not self._obstacle:
            self.enter(min(self.leaves))

    def digest(self) -> str:
        """It raises if what ran cannot be accounted for."""
        if self._obstacle:
            raise Unaccounted(self._obstacle)
        counted = sorted(self._counted_packages - self._in_the_key)
        return digest(super().digest(), *map(packages.digest_of, counted))

    def give_up(self, cause: str) -> None:
        package = self.origin.package
        if package not in self.vouched and not self._obstacle:
            self._obstacle = f"{self.origin or 'it'} reaches {cause}"
            if package:
                self._obstacle += f". CACHEKIT_VOUCH_FOR={package} would share it all the same"

    def parts_of(self, obj: Any) -> Iterator[Any]:
        # A path differs between machines, and what vouched code reads there does not count anyway.
        for part in self._parts(obj):
            is_a_path = (
                type(part) is str and self.origin.package in self.vouched and _PATH.search(part)
            )
            yield "a path" if is_a_path else part

    def _parts(self, obj: Any) -> Iterator[Any]:
        kind, module = type(obj), _module_of(obj)
        if not self.origin.module and not libraries.is_library(module):
            self.origin = Origin(module)
        if self._is_a_leaf(obj):
            self.leaves[self.number_of(obj)] = obj
            yield "a leaf"
            if self._has_entered:  # What has run may read these without a call.
                yield from (obj.__name__, vars(obj))
        elif id(obj) in self._replaced and not libraries.has_user_code(obj):
            yield f"what torch had at {self._replaced[id(obj)]}"
        elif obj is os.environ or obj is os.getenv:
            self.reads_variables = True
            yield "the variables, as they are seen to be read"
        elif instances.is_kernel(obj):
            yield fingerprint(obj, "a Triton kernel")
        elif module.partition(".")[0] in self.vouched:
            yield from self._vouched_parts(obj, module)
        elif issubclass(kind, NATIVE_CALLABLES) and not libraries.is_library(module or "builtins"):
            yield from self._native_parts(obj, module)
        else:
            yield from super().parts_of(obj)

    def _is_a_leaf(self, obj: Any) -> bool:
        kind = type(obj)
        if kind is types.FunctionType:
            return not libraries.is_library_function(obj)
        if self._has_entered:
            return False
        if kind is functools.partial:
            return type(obj.func) is types.FunctionType and self._is_a_leaf(obj.func)
        return not issubclass(kind, type) and _is_plain_python(kind)

    def _entered(self, number: int, leaf: Any) -> Iterator[Any]:
        yield number
        if type(leaf) is types.FunctionType:
            self.packages.add(self.origin.package)
        if self.origin.package in self.vouched:
            yield from self._vouched_parts(leaf, self.origin.module)
            return
        yield from super().parts_of(leaf)
        if type(leaf) is types.FunctionType:
            if names := self.names & _LOOKS_INTO_FUNCTIONS:
                raise Unaccounted(min(names))
            if _STACK_TRACE in self.names:
                raise Unaccounted("a node's stack trace")

    def _vouched_parts(self, obj: Any, module: str) -> Iterator[Any]:
        """The package's files stand for its code and globals. What it was given still counts."""
        self.origin, kind = Origin(module), type(obj)
        self._counted_packages.add(self.origin.package)
        yield module
        if kind is types.FunctionType:
            yield from (tripwires.real_code(obj), obj.__defaults__, obj.__kwdefaults__)
            yield closure_of(obj)
        elif issubclass(kind, type):
            members = members_of(obj).values()
            yield from (obj.__qualname__, obj.__bases__)
            yield from (it for it in members if type(it) in (types.FunctionType, *_METHODS))
        elif not issubclass(kind, (types.ModuleType, *NATIVE_CALLABLES)):
            yield from super().parts_of(obj)

    def _native_parts(self, function: Any, module: str) -> Iterator[Any]:
        """No tripwire sees a call of it, so it counts by its library's bytes from the start."""
        if file := getattr(sys.modules.get(module), "__file__", None):
            yield from (function.__name__, file_digest(file))
        yield from super().parts_of(function)
