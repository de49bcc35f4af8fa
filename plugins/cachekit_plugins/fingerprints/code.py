"""A digest of live Python objects and of all that their code can reach.

It covers bytecode, constants, defaults, closures, globals and callees. It leaves out file names,
line numbers and addresses, so the same code in another folder or below a new comment agrees.

It never drops what it does not understand. It raises `Unaccounted` instead, and the caller then
shares nothing that depends on the object.
"""

import builtins
import collections
import collections.abc
import contextlib
import hashlib
import importlib.util
import io
import logging
import numbers
import os
import re
import sys
import types
from abc import ABCMeta
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from cachekit.provisional import messages, pristine, without_patches
from cachekit_plugins.fingerprints import (
    distributed,
    global_state,
    gpu,
    host,
    instances,
    libraries,
    named_attributes,
    packages,
    references,
    tripwires,
)
from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.fingerprints.instances import Fields
from cachekit_plugins.fingerprints.live_objects import (
    ATOMS,
    BOOKKEEPING,
    NATIVE_CALLABLES,
    closure_of,
)
from cachekit_plugins.fingerprints.local_imports import LocalImport
from cachekit_plugins.fingerprints.references import Import, Reference
from cachekit_plugins.fingerprints.unaccounted import RegisteredUnseen, Unaccounted

_MAX_OBJECTS = 200_000
_ORDERS_SETS = "__hash__"  # It decides only the order of a set, which counts where the set is met.
_PASSES = "torch._inductor.custom_graph_pass"
_REFLECTION = frozenset(("__globals__", "__builtins__", "__subclasses__", "f_globals", "f_back"))
_GPU_QUESTIONS = tuple(
    f"torch.cuda.{name}"
    for name in ("get_device_capability", "get_device_name", "is_available", "is_bf16_supported")
)
_ABOUT_THE_GROUPS = tuple(
    f"torch.distributed.{name}"
    for name in (
        "distributed_c10d.get_world_size",
        "distributed_c10d.is_initialized",
        "is_available",
    )
)
_CPU_QUESTIONS = re.compile(r"torch\.(cpu|_C\._cpu)\._is_\w+_supported")
_OPEN_A_DEVICE = re.compile(r"torch\.cuda\.[\w.]*(?<=\.)(current_|get_rng_state)")
_OPERATORS_OF_TORCH = ("torch.ops.aten", "torch.ops.prims")  # Every key has their overrides.
_ABSTRACT = [
    it
    for module in (collections.abc, numbers, contextlib, io, os)
    for it in vars(module).values()
    if type(it) is ABCMeta
]
MISSING = "(not defined)"
UNKNOWN = "as the graph records it"
_LOGGERS = "any logger"
_LOG_LEVELS = frozenset(("isEnabledFor", "getEffectiveLevel", "level", "handlers", "disabled"))


class Origin(NamedTuple):
    """The foreign code through which a walk has reached an object."""

    module: str = ""
    file: str = ""
    line: int = 0

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def __str__(self) -> str:
        where = f", line {self.line} of {os.path.basename(self.file)}," if self.line else ""
        return f"{self.module}{where}" or "it"


class Walker:
    """Hashes objects, and then all that they lead to, each one once.

    A subclass changes what counts of an object in `parts_of`, and what follows from one that cannot
    be read in `give_up`.
    """

    def __init__(self, filed: Mapping[int, Any] | None = None) -> None:
        """`filed` has what torch's tables hold under a class or an operator, by its id."""
        self._filed = filed or {}
        self._hasher = hashlib.sha256()
        # The list also keeps each object alive, so that its id stays unique.
        self._objects: list[Any] = []
        self._origins: list[Origin] = []
        self._numbers: dict[int, int] = {}
        self._done = 0
        self.origin = Origin()
        self.names: set[str] = set()  # These are all that the code so far mentions.
        self._asked: list[tuple[int, named_attributes.Offer]] = []
        self._offers: dict[str, list[tuple[int, named_attributes.Offer]]] = collections.defaultdict(
            list
        )
        self._has_tensor_class = False
        self.named: list[Any] = []  # These are its functions' globals, closures and defaults.
        self.texts: set[str] = set()  # These are the strings among its parts.

    def walk(self, parts: Iterable[Any]) -> None:
        self._hash(parts)
        while self._done < len(self._objects) or self._asked:
            if self._done == len(self._objects):
                asked, self._asked = self._asked, []
                self._hash(self._answers(asked))
                continue
            obj, self.origin = self._objects[self._done], self._origins[self._done]
            self._done += 1
            self._hash(self._with_extras(self._done - 1, obj))

    def digest(self) -> str:
        return self._hasher.hexdigest()[:40]

    def number_of(self, obj: object) -> int:
        return self._numbers[id(obj)]

    def give_up(self, cause: str) -> None:
        raise Unaccounted(f"{self.origin} reaches {cause}")

    def parts_of(self, obj: Any) -> Iterator[Any]:
        kind = type(obj)
        yield kind.__qualname__
        if kind is types.CodeType:
            yield code_digest(obj)
        elif kind is types.FunctionType:
            is_library = libraries.is_library_function(obj)
            yield from _library_function_parts(obj) if is_library else self.function_parts(obj)
        elif kind is Fields:
            yield from self._field_parts(obj)
        elif issubclass(kind, type):
            yield from _class_parts(obj)
        elif issubclass(kind, NATIVE_CALLABLES):
            yield from _native_function_parts(obj)
        elif issubclass(kind, types.ModuleType) and obj.__name__ in _OPERATORS_OF_TORCH:
            yield obj.__name__
        elif issubclass(kind, types.ModuleType):
            # Code that is given a whole module may read any of its attributes without naming one.
            raise Unaccounted(f"the module {obj.__name__} as a value")
        else:
            yield from instances.parts(obj)

    def function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        code = tripwires.real_code(function)
        self.origin = Origin(libraries.module_of(function), code.co_filename, code.co_firstlineno)
        for nested in references.nested_code(code):
            self.mention(named_attributes.names_in(nested))
            if names := _REFLECTION.intersection(nested.co_names):
                raise Unaccounted(min(names))
        self.mention(order_of(name) for name in references.shows_order_of(code))
        yield from (code, function.__name__, function.__defaults__, function.__kwdefaults__)
        yield vars(function)
        self.named += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if self.may_order_a_set(code):
            yield hash("cachekit")  # The order of a set follows from the seed of the process.
        if not self._has_tensor_class and "torch" in sys.modules:
            # A rule gets tensors as arguments, so it can use a patched method of `Tensor` without
            # naming that class.
            self._has_tensor_class = True
            yield sys.modules["torch"].Tensor
        closure = closure_of(function)
        for reference in references.references(code):
            self.origin = self.origin._replace(line=reference.line)
            yield (value := self._value_of(function, closure, reference))
            self.named.append(value)
            self.mention([_LOGGERS] if value is _LOGGERS else ())
        if _LOGGERS in self.names and not self.names.isdisjoint(_LOG_LEVELS):
            raise Unaccounted("the level of a logger that it looks up by name")

    def may_order_a_set(self, code: types.CodeType) -> bool:
        return references.builds_sets(code)

    def _value_of(self, function: Any, closure: dict[str, Any], reference: Reference) -> Any:
        if isinstance(root := reference.root, Import):
            local = LocalImport(function, root, reference)
            if local.is_foreign():
                return self.foreign_import(local)
            is_idle = reference.is_unused and reference.only_presence
            return None if is_idle and libraries.is_library(local.package) else self.imported(local)
        if reference.is_global:
            value = function.__globals__.get(root, vars(builtins).get(root, MISSING))
        else:
            value = closure.get(root, MISSING)
        return _resolve(value, reference, self.attribute)

    def foreign_import(self, local: LocalImport) -> Any:
        # An installed package imports its own modules like this to get out of circles.
        is_its_own = local.package == self.origin.package and packages.is_installed(local.package)
        return self.imported(local) if is_its_own or local.is_loaded() else self.not_loaded(local)

    def not_loaded(self, local: LocalImport) -> Any:
        raise Unaccounted(f"the module {local.module}, which is not imported yet")

    def imported(self, local: LocalImport) -> Any:
        try:
            module = local.run()
        except ImportError:
            return MISSING
        if local.reference.is_unused and local.reference.only_presence:
            return "imported"
        return _resolve(module, local.reference, self.attribute)

    def attribute(self, module: Any, name: str) -> Any:
        if not issubclass(type(module), types.ModuleType) or libraries.is_library(module.__name__):
            return getattr(module, name, MISSING)
        members = vars(module)
        is_computed = name not in members and "__getattr__" in members
        if is_computed or type(module) is not types.ModuleType:
            raise Unaccounted(f"{module.__name__}.{name}, which is computed when it is read")
        return members.get(name, MISSING)

    def mention(self, names: Iterable[str]) -> None:
        for name in sorted(set(names) - self.names):
            self.names.add(name)
            self._asked += self._offers.pop(name, ())

    def offer(self, number: int, offer: named_attributes.Offer) -> None:
        """Let an attribute of the object with this number count once some code asks for it."""
        if not offer.ways or not self.names.isdisjoint(offer.ways):
            self._asked.append((number, offer))
        else:
            for way in offer.ways:
                self._offers[way].append((number, offer))

    def _field_parts(self, fields: Fields) -> Iterator[Any]:
        for name, value in fields.items():
            yield from (name, instances.without_order(value))
            self.offer_order(fields, name)

    def offer_order(self, fields: Fields, name: str) -> None:
        """Let the order of an attribute that is a set count once some code could show it."""
        if instances.without_order(value := fields[name]) is not value:
            order = named_attributes.Offer.of(name, value, [order_of(name)])
            self.offer(self.number_of(fields), order)

    def _with_extras(self, number: int, obj: Any) -> Iterator[Any]:
        yield from self.parts_of(obj)
        yield from self._filed.get(id(obj), ())
        for offer in named_attributes.offers(obj):
            self.offer(number, offer)

    def _answers(self, asked: list[tuple[int, named_attributes.Offer]]) -> Iterator[Any]:
        for number, offer in asked:
            self.origin = self._origins[number]
            if (value := offer.read()) is not named_attributes.NOTHING:
                yield from (number, offer.name, value)

    def _hash(self, parts: Iterable[Any]) -> None:
        update = self._hasher.update
        try:
            for part in parts:
                if type(part) not in ATOMS:
                    part = without_patches(part)
                if type(part) in ATOMS:
                    self.texts.update([part] if type(part) is str else ())
                    update(f"{part!r},".encode("utf-8", "backslashreplace"))
                    continue
                if id(part) not in self._numbers:
                    if len(self._objects) > _MAX_OBJECTS:
                        raise Unaccounted(f"more than {_MAX_OBJECTS} objects")
                    self._numbers[id(part)] = len(self._objects)
                    self._objects.append(part)
                    self._origins.append(self.origin)
                update(b"#%d," % self._numbers[id(part)])
        except RegisteredUnseen:
            raise
        except Exception as error:  # noqa: BLE001 - whatever could not be read is not accounted for
            update(b"unread")
            is_known = isinstance(error, Unaccounted)
            self.give_up(str(error) if is_known else f"an error ({messages.error_text(error)})")
        update(b";")


def fingerprint(root: object, what: str = "") -> str:
    """`what` names the root in the message of an `Unaccounted`."""
    walker = Walker()
    try:
        walker.walk([root])
    except RegisteredUnseen:
        raise
    except Unaccounted as error:
        raise Unaccounted(f"{what or 'its code'}: {error}") from None
    return walker.digest()


def fingerprint_if_known(root: object) -> str:
    """Fingerprint code whose effect the graph has already recorded, so that it may be unknown."""
    try:
        return fingerprint(root)
    except Unaccounted:
        return UNKNOWN


def order_of(name: str) -> str:
    return f"the order of {name}"


def _resolve(value: Any, reference: Reference, attribute: Callable[[Any, str], Any]) -> Any:
    """The object that a dotted name stands for. Only modules are looked into by name."""
    attributes = list(reference.attributes)
    while attributes and _is_a_namespace(value):
        value = attribute(value, attributes.pop(0))
    if reference.is_called_bare and not attributes and libraries.is_getter(value):
        return ["the answer", value.__name__, _answer(value)]
    if issubclass(type(value), types.ModuleType) and reference.only_presence:
        return "a module"
    if issubclass(type(value), types.ModuleType) and reference.probed:
        return attribute(value, reference.probed) is not MISSING
    if value is logging.getLogger:
        return _LOGGERS
    if value is importlib.util.find_spec and reference.literal and "." not in reference.literal:
        return ["installed", importlib.util.find_spec(reference.literal) is not None]
    is_variable = value is os.getenv or (value is os.environ and attributes in ([], ["get"]))
    if is_variable and reference.literal is not None:
        return ["variable", os.environ.get(reference.literal)]
    return instances.without_order(value) if reference.only_membership and not attributes else value


def _is_a_namespace(value: object) -> bool:
    """The switches in `torch.backends` are attributes of objects that stand for modules."""
    kind = type(value)
    is_of_settings = str(kind.__module__).startswith(("torch.backends", "torch.utils._config_mod"))
    return issubclass(kind, types.ModuleType) or is_of_settings


def _answer(getter: Any) -> Any:
    opens_a_device = _OPEN_A_DEVICE.match(f"{getter.__module__}.{getter.__name__}")
    if opens_a_device and not sys.modules["torch"].cuda.is_initialized():
        return "CUDA has not started"
    try:
        return getter()
    except Exception as error:  # noqa: BLE001 - that is its answer, as for a GPU that is not there
        return type(error).__name__


def _library_parts(name: str) -> Iterator[Any]:
    """A library's code counts by its name, if that settles all that it reads."""
    yield name
    if name in _ABOUT_THE_GROUPS:
        yield str(distributed.group_sizes())
    elif name.startswith("torch.distributed."):
        yield distributed.placement()
    elif name in _GPU_QUESTIONS:
        yield gpu.model_facts()
    elif _CPU_QUESTIONS.fullmatch(name):
        yield host.cpu_flags()
    elif name == "torch.utils._triton.has_triton":
        yield sys.modules["torch.utils._triton"].has_triton()
    elif not libraries.is_self_contained(name):
        raise Unaccounted(name)
    else:
        yield from global_state.read_by(name)


def _library_function_parts(function: types.FunctionType) -> Iterator[Any]:
    code = function.__code__
    yield from _library_parts(f"{libraries.module_of(function)}.{code.co_name}")
    yield from (function.__qualname__, code.co_firstlineno)
    if _is_named_in_its_module(function):
        return
    # A wrapper's closure holds its arguments, and may hold a user's code. The variables that the
    # wrapper assigns are its own bookkeeping.
    bookkeeping = references.assigned_free_variables(code)
    for name, value in closure_of(function).items():
        if name not in bookkeeping:
            is_library = type(value) is types.ModuleType and libraries.is_library(value.__name__)
            yield value.__name__ if is_library else value
    yield from (function.__defaults__, function.__kwdefaults__)


def _is_named_in_its_module(function: types.FunctionType) -> bool:
    module = str(function.__module__)
    members = getattr(sys.modules.get(module), "__dict__", {})
    is_named = libraries.is_library(module) and members.get(function.__name__) is function
    return is_named and not libraries.has_user_code(function)


def _native_function_parts(function: Any) -> Iterator[Any]:
    owner = getattr(function, "__self__", None)
    yield function.__name__
    if (cls := getattr(function, "__objclass__", None)) is not None:
        yield from (cls, owner)
    elif getattr(function, "__module__", None):
        module = function.__module__
        is_operator = function.__qualname__.startswith("_VariableFunctionsClass.")
        yield from _library_parts(
            f"{module}.{function.__qualname__ if is_operator else function.__name__}"
        )
    elif owner is None:
        raise Unaccounted(f"the native function {function.__qualname__}")
    else:
        yield owner


def _class_parts(cls: type) -> Iterator[Any]:
    name = f"{cls.__module__}.{cls.__qualname__}"
    if "__entries" in vars(cls) and libraries.is_library(str(cls.__module__)):
        yield name  # It is one of torch's enums in C++.
    elif libraries.is_library_class(cls):
        yield from _library_parts(name)
    else:
        yield from (cls.__qualname__, type(cls), cls.__bases__, members_of(cls))
        # `register` makes subclasses that no class lists among its bases.
        yield from (base.__name__ for base in _ABSTRACT if issubclass(cls, base))
        if "_abc_impl" in vars(cls):
            for it in sorted(
                _registered_with(cls), key=lambda it: (it.__qualname__, it.__module__)
            ):
                yield it if libraries.has_user_code(it) else it.__qualname__


def _registered_with(abstract: Any) -> Iterator[type]:
    """A class that is registered with a subclass is a virtual subclass of this one too."""
    registered = (reference() for reference in sys.modules["_abc"]._get_dump(abstract)[0])
    yield from (it for it in registered if it is not None)
    for subclass in abstract.__subclasses__():
        yield from _registered_with(subclass)


def members_of(cls: type) -> Fields:
    members = ((name, without_patches(value)) for name, value in vars(cls).items())
    # What the `uuid` of a pass returns is in torch's key, and it often reads the pass's file.
    is_a_pass = any(base.__module__ == _PASSES for base in cls.__mro__)
    left_out = {*BOOKKEEPING, _ORDERS_SETS, *(["uuid"] if is_a_pass else [])}
    return Fields(
        (name, value)
        for name, value in members
        if name not in left_out and value is not pristine.ABSENT
    )
