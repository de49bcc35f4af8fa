"""A digest of live Python objects and of all that their code can reach.

It covers bytecode, constants, defaults, closures, globals and callees. It leaves out file names,
line numbers and addresses, so the same code in another folder or below a new comment agrees.

It never drops what it does not understand. It raises `Unaccounted` instead, and the caller then
shares nothing that depends on the object.
"""

import builtins
import functools
import hashlib
import importlib.util
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from cachekit.provisional import describe
from cachekit_plugins.fingerprints import (
    distributed,
    gpu,
    host,
    instances,
    libraries,
    on_request,
    references,
)
from cachekit_plugins.fingerprints.references import Import, Reference
from cachekit_plugins.fingerprints.unaccounted import RegisteredUnseen, Unaccounted

_MAX_OBJECTS = 200_000
_CLASS_BOOKKEEPING = (
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__"),
    *("__annotations__", "__annotate_func__", "__annotations_cache__"),
    *("_abc_impl", "_autograd_function_id"),
    "__hash__",  # It decides only the order of a set, which counts where the set is met.
)
_REFLECTION = frozenset(("__globals__", "__builtins__", "__subclasses__", "f_globals", "f_back"))
_NATIVE_FUNCTIONS = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MethodWrapperType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
_GPU_QUESTIONS = tuple(
    f"torch.cuda.{name}"
    for name in ("get_device_capability", "get_device_name", "is_available", "is_bf16_supported")
)
_CPU_QUESTIONS = re.compile(r"torch\.(cpu|_C\._cpu)\._is_\w+_supported")
_OPERATORS_OF_TORCH = ("torch.ops.aten", "torch.ops.prims")  # Every key has their overrides.
_MISSING = "(not defined)"


def fingerprint(root: object, what: str = "") -> str:
    """`what` names the root in the message of an `Unaccounted`."""
    hasher = hashlib.sha256()
    # The queue also keeps each object alive, so that its id stays unique.
    queue: list[Any] = [root]
    numbers = {id(root): 0}
    try:
        for parts in _walk(queue):
            for part in parts:
                if type(part) in instances.ATOMS:
                    hasher.update(f"{part!r},".encode("utf-8", "backslashreplace"))
                    continue
                if id(part) not in numbers:
                    numbers[id(part)] = len(queue)
                    queue.append(part)
                hasher.update(b"#%d," % numbers[id(part)])
            hasher.update(b";")
            if len(queue) > _MAX_OBJECTS:
                raise Unaccounted(f"more than {_MAX_OBJECTS} objects")
    except RegisteredUnseen:
        raise
    except Exception as error:  # noqa: BLE001 - whatever could not be read is not accounted for
        cause = error if isinstance(error, Unaccounted) else f"an error ({describe(error)})"
        raise Unaccounted(f"{what or 'its code'} reaches {cause}") from None
    return hasher.hexdigest()[:40]


def fingerprint_if_known(root: object) -> str:
    """Fingerprint code whose effect the graph has already recorded, so that it may be unknown."""
    try:
        return fingerprint(root)
    except Unaccounted:
        return "as the graph records it"


def _walk(queue: list[Any]) -> Iterator[Iterable[Any]]:
    """The parts of each object in `queue`, to which the caller adds the objects among them."""
    # Tensors come to a rule as its arguments, so nothing in the rule need lead to their class.
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", None)
    names: set[str] = set()
    given = set()
    done = 0
    while done < len(queue):
        while done < len(queue):
            obj, done = queue[done], done + 1
            if type(obj) is types.CodeType:
                names |= on_request.names_in(obj)
            yield _parts(obj)
        for number, obj in enumerate([tensor_class, *queue]):
            for name, value in on_request.attributes(obj, names):
                if (number, name) not in given:
                    given.add((number, name))
                    yield number, name, value


def _parts(obj: Any) -> Iterator[Any]:
    kind = type(obj)
    yield kind.__qualname__
    if kind in instances.ATOMS:
        yield obj
    elif kind is types.CodeType:
        yield from _code_parts(obj)
    elif kind is types.FunctionType:
        is_library = libraries.is_library_function(obj)
        yield from _library_function_parts(obj) if is_library else _function_parts(obj)
    elif issubclass(kind, type):
        yield from _class_parts(obj)
    elif issubclass(kind, _NATIVE_FUNCTIONS):
        yield from _native_function_parts(obj)
    elif issubclass(kind, types.ModuleType) and obj.__name__ in _OPERATORS_OF_TORCH:
        yield obj.__name__
    elif issubclass(kind, types.ModuleType):
        # Any of its attributes might be read, and none of them is named.
        raise Unaccounted(f"the module {obj.__name__} as a value")
    else:
        yield from instances.parts(obj)


def _code_parts(code: types.CodeType) -> Iterator[Any]:
    yield from (code.co_code, code.co_names, code.co_varnames, code.co_freevars)
    yield from (code.co_argcount, code.co_kwonlyargcount, code.co_flags)
    yield getattr(code, "co_exceptiontable", None)
    yield from map(instances.without_order, code.co_consts)


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    code = function.__code__
    for nested in references.nested_code(code):
        if names := _REFLECTION.intersection(nested.co_names):
            raise Unaccounted(min(names))
    yield from (code, function.__name__, function.__defaults__, function.__kwdefaults__)
    yield vars(function)
    if references.builds_sets(code):
        yield hash("cachekit")  # The order of a set follows from the seed of the process.
    closure = libraries.closure_of(function)
    for reference in references.references(code):
        yield _resolve(function, closure, reference)


def _resolve(function: types.FunctionType, closure: dict[str, Any], reference: Reference) -> Any:
    """The object that a dotted name stands for. Only modules are looked into by name."""
    root, attributes = reference.root, list(reference.attributes)
    value: Any
    if isinstance(root, Import):
        try:
            members = root.members or ()
            value = importlib.__import__(root.module, function.__globals__, {}, members, root.level)
        except ImportError:
            return _MISSING
    elif reference.is_global:
        value = function.__globals__.get(root, vars(builtins).get(root, _MISSING))
    else:
        value = closure.get(root, _MISSING)
    while attributes and isinstance(value, types.ModuleType):
        value = _attribute(value, attributes.pop(0))
    if isinstance(value, types.ModuleType) and reference.only_presence:
        return "a module"
    if isinstance(value, types.ModuleType) and reference.probed:
        return _attribute(value, reference.probed) is not _MISSING
    if value is importlib.util.find_spec and reference.literal and "." not in reference.literal:
        return ["installed", importlib.util.find_spec(reference.literal) is not None]
    is_variable = value is os.getenv or (value is os.environ and attributes in ([], ["get"]))
    if is_variable and reference.literal is not None:
        return ["variable", os.environ.get(reference.literal)]
    return instances.without_order(value) if reference.only_membership and not attributes else value


def _attribute(module: types.ModuleType, name: str) -> Any:
    if libraries.is_library(module.__name__):
        return getattr(module, name, _MISSING)
    members = vars(module)
    if type(module) is not types.ModuleType or (name not in members and "__getattr__" in members):
        raise Unaccounted(f"{module.__name__}.{name}, which is computed when it is read")
    return members.get(name, _MISSING)


def _library_parts(name: str) -> Iterator[Any]:
    """A library's code counts by its name, if that settles all that it reads."""
    yield name
    if name.startswith("torch.distributed."):
        yield distributed.placement()
    elif name in _GPU_QUESTIONS:
        yield gpu.model_facts()
    elif _CPU_QUESTIONS.fullmatch(name):
        yield host.cpu_flags()
    elif name == "torch.utils._triton.has_triton":
        yield sys.modules["torch.utils._triton"].has_triton()
    elif not libraries.is_self_contained(name):
        raise Unaccounted(name)


def _library_function_parts(function: types.FunctionType) -> Iterator[Any]:
    code = function.__code__
    yield from _library_parts(f"{libraries.module_of(function)}.{code.co_name}")
    yield from (function.__qualname__, code.co_firstlineno)
    if _is_named_in_its_module(function):
        return
    # A wrapper's closure holds its arguments, and may hold a user's code. The variables that the
    # wrapper assigns are its own bookkeeping.
    bookkeeping = references.assigned_free_variables(code)
    for name, value in libraries.closure_of(function).items():
        if name not in bookkeeping:
            is_library = isinstance(value, types.ModuleType) and libraries.is_library(
                value.__name__
            )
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
    members = {
        member: value for member, value in vars(cls).items() if member not in _CLASS_BOOKKEEPING
    }
    if "__entries" in members and libraries.is_library(str(cls.__module__)):
        yield name  # It is one of torch's enums in C++.
    elif libraries.is_library_class(cls):
        yield from _library_parts(name)
        yield from _patched_members(cls)
    else:
        yield from (cls.__qualname__, type(cls), cls.__bases__, members)


def _patched_members(cls: type) -> Iterator[Any]:
    for base in cls.__mro__:
        for name, member in vars(base).items():
            is_function = type(member) in (types.FunctionType, functools.partialmethod)
            if is_function and libraries.has_user_code(getattr(member, "func", member)):
                yield from (name, member)
