"""The fingerprint of one piece of foreign code, which goes only as far as the code has run.

A function that has not been called is a leaf. When it is about to be, it is *entered*: its code and
all that it names are added, with the functions among those as new leaves. So each object counts as
it was before the code could change it. A reader enters the same leaves, by their numbers, and runs
nothing.
"""

import collections
import enum
import functools
import itertools
import os
import re
import sys
import types
from collections.abc import Iterator, Set
from typing import Any

from cachekit import digest
from cachekit_plugins.fingerprints import (
    device_use,
    instances,
    libraries,
    packages,
    references,
    tags,
    tripwires,
)
from cachekit_plugins.fingerprints.code import (
    UNKNOWN,
    Origin,
    Walker,
    fingerprint,
    fingerprint_if_known,
    members_of,
)
from cachekit_plugins.fingerprints.live_objects import (
    ATOMS,
    HOLDERS,
    NATIVE_CALLABLES,
    closure_of,
    fields_of,
    is_code,
)
from cachekit_plugins.fingerprints.local_imports import LocalImport
from cachekit_plugins.fingerprints.places import Places, label_of
from cachekit_plugins.fingerprints.references import Reference
from cachekit_plugins.fingerprints.toolchain import file_digest
from cachekit_plugins.fingerprints.unaccounted import Unaccounted

# Code that names one of these may depend on a function without calling it.
_LOOKS_INTO_FUNCTIONS = frozenset(("__code__", "__defaults__", "__kwdefaults__", "__closure__"))
# These attributes lead from a graph to the program's paths, variables and real tensors, which are
# in no key.
_BEHIND_THE_GRAPH = {"stack_trace", "from_node", "_dynamo_source", "grapharg"}
_BEHIND_THE_GRAPH |= {"real_inputs", "params_flat", "tensor_dict"}
# A rule mostly draws on fake tensors, and the draw becomes a node. A pass draws real numbers.
_DRAWS = re.compile(
    r"rand(n|int|perm|om_)?(_like)?|\w*(normal|uniform|bernoulli|dropout)_?|multinomial|orthogonal_"
)
_HAS_REAL_TENSORS = frozenset(
    ("item", "tolist", "numpy", "unset_fake_temporarily", "_disable_current_modes", "get_attr")
)
_PATH = re.compile(r"""(^|["'\s])/[^/\s]+/""")
_MOST_ITEMS = 256
_METHODS = (staticmethod, classmethod)
_BY_NAME = (type, types.FunctionType, *NATIVE_CALLABLES)


def _module_of(obj: object) -> str:
    kind = type(obj)
    if kind is types.FunctionType:
        return libraries.module_of(obj)  # type: ignore[arg-type]
    if issubclass(kind, types.ModuleType):
        return str(vars(obj).get("__name__"))
    return str((obj if issubclass(kind, type | types.BuiltinFunctionType) else kind).__module__)


def _is_plain_python(cls: type) -> bool:
    """Whether each read of an instance's state goes through `__getattribute__`."""
    is_foreign = cls.__module__ == "unittest.mock" or not libraries.is_library(str(cls.__module__))
    return is_foreign and not any(map(libraries.is_native, cls.__mro__[:-1]))


def _is_to_come(leaf: Any) -> bool:
    return type(leaf) is LocalImport and not leaf.is_loaded()


def _methods_of(cls: type) -> Iterator[Any]:
    """Its foreign functions, also those under a decorator."""
    members = (member for base in cls.__mro__ for member in members_of(base).values())
    queue, seen = list(filter(is_code, members)), set()
    for obj in queue:
        kind = type(obj)
        if id(obj) in seen or issubclass(kind, (type, types.ModuleType, *NATIVE_CALLABLES)):
            continue
        seen.add(id(obj))
        if kind is types.FunctionType and not libraries.is_library_function(obj):
            yield obj
            continue
        if kind is types.FunctionType:
            held = list(closure_of(obj).values())
        else:
            held = [*fields_of(obj).values(), *(getattr(obj, it) for it in HOLDERS.get(kind, ()))]
            held += [vars(base).get(it) for base in kind.__mro__ for it in ("__call__", "__get__")]
        queue += filter(callable, held)


def _is_a_note(name: str, value: Any) -> bool:
    """Vouched code may keep for its messages when it ran, or from where it was called."""
    lines = value if type(value) in (list, tuple) else ()
    is_a_stack = any(type(line) is str and line.startswith('  File "') for line in lines[:1])
    return is_a_stack or name.endswith(("start_time", "end_time"))


def _summary(value: Any, depth: int = 3) -> Any:
    if type(value) in ATOMS:
        return repr(value)
    if not (depth and isinstance(value, list | dict | set | tuple | collections.deque)):
        return value.name if isinstance(value, enum.Enum) else label_of(value)
    items = dict.values(value) if isinstance(value, dict) else value
    return len(value), [_summary(it, depth - 1) for it in itertools.islice(items, _MOST_ITEMS)]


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
        self.codes: list[types.CodeType] = []  # These belong to those functions.
        self.reads_variables = False
        self.is_unwatchable = False  # Code whose calls cannot be detected is taken to have run.
        self.may_import: set[int] = set()  # The writer's compile has run these imports.
        # `state` has the values that each attribute or variable had, and `consulted` the names on
        # which the code has branched.
        self.state: dict[str, list[Any]] = collections.defaultdict(list)
        self.consulted: set[str] = set()
        self._counted_packages: set[str] = set()
        self._in_the_key = in_the_key
        self._obstacle = ""
        self._has_entered = False
        self._at: Any = None
        self.walk([root])
        self.surface = super().digest()

    def triggers_of(self, leaf: Any, *, with_reads: bool) -> list[Any]:
        """The tripwires that stand for a use of the leaf. An object's own is set `with_reads`."""
        if type(leaf) is types.FunctionType:
            return [leaf]
        if type(leaf) is functools.partial:
            return [leaf.func]
        if type(leaf) is LocalImport:
            return []
        return [*_methods_of(type(leaf)), *([leaf] if with_reads else [])]

    def enter(self, number: int) -> None:
        leaf, self._has_entered = self.leaves.pop(number), True
        inner = leaf.func if type(leaf) is functools.partial else leaf
        self.origin = Origin(_module_of(leaf.function if type(leaf) is LocalImport else inner))
        self.walk(self._entered(number, leaf))
        self.steps.append((number, super().digest()[:8]))

    def enter_all(self, but: Set[int] = frozenset()) -> None:
        """It leaves out the imports that have not run."""
        while not self._obstacle and (
            ready := [it for it in self.leaves.keys() - but if not _is_to_come(self.leaves[it])]
        ):
            self.enter(min(ready))

    def loaded_imports(self) -> set[int]:
        imports = ((number, it) for number, it in self.leaves.items() if type(it) is LocalImport)
        return {number for number, it in imports if it.is_loaded()}

    def has_run_only_known_code(self) -> bool:
        """Whether all that ran is of the package that the inventory trusts."""
        return (
            bool(self._in_the_key) and not self.is_unwatchable and self.packages <= self._in_the_key
        )

    def may_know_the_gpu(self) -> bool:
        """Whether what ran could tell one GPU from another, or has run without being read."""
        if self.is_unwatchable or self.packages & self.vouched:
            return True
        return (
            any(map(device_use.is_telling_text, self.texts))
            or any(map(device_use.is_telling, self._objects))
            or not all(map(device_use.only_computes, self.named))
            or any(map(device_use.may_ask, self.codes))
        )

    def foreign_import(self, local: LocalImport) -> Any:
        return local

    def digest(self) -> str:
        """It raises if what ran cannot be accounted for."""
        for leaf in self.leaves.values():
            if type(leaf) is LocalImport and leaf.has_failed():
                self.origin = Origin(_module_of(leaf.function))
                self.give_up(f"an import of {leaf.module} that has failed")
        if self._obstacle:
            raise Unaccounted(self._obstacle)
        counted = sorted(self._counted_packages - self._in_the_key)
        tagged = tags.named_in(self.names) if "target" in self.names else ()
        more = [fingerprint(tagged, "a value on an operator")] if tagged else []
        return digest(super().digest(), *map(packages.digest_of, counted), *more)

    def give_up(self, cause: str) -> None:
        package = self.origin.package
        if package not in self.vouched and not self._has_entered:
            self.is_unwatchable |= callable(self._at) and not issubclass(type(self._at), _BY_NAME)
        if package not in self.vouched and not self._obstacle:
            self._obstacle = f"{self.origin} reaches {cause}"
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
        kind, module, self._at = type(obj), _module_of(obj), obj
        if not self.origin.module and not libraries.is_library(module):
            self.origin = Origin(module)
        for name, value in obj.items() if kind is instances.Fields else ():
            self.state[name].append(_summary(value))
        is_vouched = self.origin.package in self.vouched
        if is_vouched and kind is instances.Fields:
            for name in [name for name, value in obj.items() if _is_a_note(name, value)]:
                del obj[name]
        if self._is_a_leaf(obj):
            self.leaves[self.number_of(obj)] = obj
            yield "a leaf"
            # A function's name and attributes can be read without calling it.
            if self._has_entered and kind is not LocalImport:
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
            return kind is LocalImport
        if issubclass(kind, types.ModuleType):
            return not libraries.is_library(_module_of(obj))
        if instances.is_kernel(obj):
            return fingerprint_if_known(obj) is UNKNOWN
        if kind is functools.partial:
            return type(obj.func) is types.FunctionType and self._is_a_leaf(obj.func)
        return not issubclass(kind, type) and _is_plain_python(kind)

    def _entered(self, number: int, leaf: Any) -> Iterator[Any]:
        yield number
        if type(leaf) is LocalImport:
            yield from self._import_parts(leaf, is_late=number in self.may_import)
            return
        if instances.is_kernel(leaf):
            yield fingerprint(leaf, "a Triton kernel")
        if type(leaf) is types.FunctionType:
            self.packages.add(self.origin.package)
            self.codes.append(tripwires.real_code(leaf))
            self.consulted |= references.consulted_names(tripwires.real_code(leaf))
        if self.origin.package in self.vouched:
            yield from self._vouched_parts(leaf, self.origin.module)
            return
        yield from super().parts_of(leaf)
        if type(leaf) is types.FunctionType:
            if names := self.names & _LOOKS_INTO_FUNCTIONS:
                raise Unaccounted(min(names))
            if names := self.names & _BEHIND_THE_GRAPH:
                raise Unaccounted(f"a graph's {min(names)}")
            if self.names & _HAS_REAL_TENSORS and any(map(_DRAWS.fullmatch, self.names)):
                raise Unaccounted("torch's random numbers")

    def _import_parts(self, local: LocalImport, *, is_late: bool) -> Iterator[Any]:
        yield self.imported(local) if is_late else super().foreign_import(local)
        if is_late:  # The module's own statements have run in the compile.
            path = getattr(sys.modules.get(local.module), "__file__", None)
            yield path and file_digest(path)
            is_known = local.package in self.vouched or packages.is_installed(local.package)
            if local.reference.is_unused and not is_known:
                raise Unaccounted(f"whatever the import of {local.module} does")

    def _value_of(self, function: Any, closure: dict[str, Any], reference: Reference) -> Any:
        value = super()._value_of(function, closure, reference)
        if type(name := reference.root) is str:
            self.state[name].append(_summary(value))
        return value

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
