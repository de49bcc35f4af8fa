"""Describes live objects in words that mean the same in another process.

Dynamo's guards take for granted what does not change within one process: the methods of a class,
the defaults of a function, a module's hooks, which objects are the same one. This writes that down.
Each object gets a number when it is first met, so sharing and tying show as equal numbers.
"""

import abc
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import logging
import math
import os
import re
import sys
import types
import typing
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from cachekit_plugins.fingerprints import custom_ops, distributed, dynamo_tables
from cachekit_plugins.fingerprints.code import fingerprint
from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.fingerprints.libraries import (
    is_library,
    is_library_function,
    is_mutable,
    is_native,
)
from cachekit_plugins.fingerprints.live_objects import (
    BOOKKEEPING,
    HOLDERS,
    NATIVE_CALLABLES,
    value_of,
)
from cachekit_plugins.fingerprints.named_attributes import ABOUT_THE_SOURCE, about_the_source
from cachekit_plugins.fingerprints.references import global_names, nested_code
from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.traces.objects import (
    ATOMS,
    cell_contents,
    device_name,
    fields_of,
    is_a_gpu,
    is_a_namespace,
    lasting_keys,
    stable_name,
    unguarded_properties,
)
from cachekit_plugins.traces.set_order import has_a_fixed_order
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace

Line = tuple[str, str]  # A line is a label and the text that is compared.


class Depth(enum.Enum):
    """How much of an object's data could have gone into the trace without a guard."""

    GUARDED = "none: Dynamo reads it through sources, each with a guard of its own"
    NAMED = "the fields that the traced code names"
    RUN = "the fields that are named by code which Dynamo has run instead of tracing it"
    WHOLE = "all: Dynamo takes the object for a constant"


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MADE_AND_COPIED = ("__init__", "__setstate__")  # Dynamo sees these only by tracing them.
# Dynamo reads members of these under names that no traced code has.
_READ_UNNAMED = (enum.Enum, tuple, torch.autograd.Function)
_OF_A_FIELD = ("name", "default", "default_factory", "init", "compare", "kw_only", "_field_type")
_WITHOUT_STATE_IN_C = (types.SimpleNamespace, functools._lru_cache_wrapper)
_MODULES_OF_VALUES = ("datetime", "decimal")  # The `repr` of their objects leaves nothing out.
_MEMBERS_OF_A_MODULE = ("_parameters", "_buffers", "_modules")
# Kernels assume this of a pointer, and a view of another dtype needs up to as much.
_ALIGNMENT = 16
_MOST_UNGUARDED_OBJECTS = 100_000


class Description:
    """The description of all objects that one trace leads to."""

    def __init__(self, names: Collection[str], run_names: Collection[str] = ()) -> None:
        """`names` are all that the trace mentions, and `run_names` those of untraced code."""
        # The list also keeps each object alive, so that its id stays unique.
        self.objects: list[Any] = []
        self.codes: dict[str, types.CodeType] = {}
        # This is set once a CUDA device was met as a value, and not only as a tensor's device.
        self.has_a_gpu = False
        self._names, self._run_names = frozenset((*names, *run_names)), frozenset(run_names)
        self._uses_pytrees = any(name.startswith("tree_") for name in names)
        self._numbers: dict[int, int] = {}
        self._storages: dict[int, int] = {}
        self._nans: dict[int, tuple[int, float]] = {}
        self._described: set[tuple[int, Depth]] = set()
        self._unguarded = 0
        # These keys of dicts are described only if something else leads to them.
        self._keys: list[tuple[str, Any]] = []
        self._waiting: collections.deque[tuple[Any, Depth]] = collections.deque()

    def number_of(self, obj: object) -> int | None:
        return self._numbers.get(id(obj))

    def number_if_shallower(self, obj: object, depth: Depth) -> int | None:
        """Its number, unless it has been described to that depth."""
        number = self._numbers[id(obj)]
        return None if (number, _depth_for(obj, depth)) in self._described else number

    def lines(self, label: str, value: object, depth: Depth) -> Iterator[Line]:
        """About `value`, and then about each object that it is the first to lead to."""
        yield label, self._refer(value, depth)
        while self._waiting:
            obj, its_depth = self._waiting.popleft()
            yield from self._about(label, obj, its_depth)

    def code_text(self, code: types.CodeType, scope: Mapping[str, Any]) -> str:
        """Dynamo does not guard that a global is missing, nor that none hides a builtin."""
        orders: list[list[Any]] = []
        for nested in nested_code(code):
            self.codes.setdefault(code_digest(nested), nested)
            sets = (constant for constant in nested.co_consts if type(constant) is frozenset)
            orders += map(list, filter(has_a_fixed_order, sets))
        is_users = scope and not is_library(str(scope.get("__name__")))
        missing = [name for name in global_names(code) if name not in scope] if is_users else []
        return f"{code_digest(code)} {missing} {orders}"

    def builtins(self, scope: Mapping[str, Any]) -> Iterator[Line]:
        """Dynamo guards a name in `builtins` only if it is there, and can be called."""
        members = torch._dynamo.output_graph.get_builtins_dict(scope)
        named = sorted(self._names.intersection(members).difference(vars(types.ModuleType(""))))
        yield "the names in builtins", str(named)
        for name in named:
            if not callable(members[name]):
                yield from self.lines(f"the builtin {name}", members[name], Depth.WHOLE)

    def relations(self) -> Iterator[Line]:
        """Which of the objects are keys of a dict, and which are registered with an ABC."""
        for label, key in self._keys:
            parts = tuple.__iter__(key) if type(key) is tuple else [key]
            yield f"a key of {label}", str([self.number_of(part) for part in parts])
        classes = [obj for obj in self.objects if issubclass(type(obj), type)]
        classes += sorted(ATOMS | {tuple}, key=stable_name)
        for base in [cls for cls in classes if issubclass(type(cls), abc.ABCMeta)]:
            with contextlib.suppress(TypeError):  # A protocol that does not answer this.
                answers = [number for number, cls in enumerate(classes) if issubclass(cls, base)]
                yield f"what is registered with {base.__qualname__}", str(answers)

    def _refer(self, value: Any, depth: Depth) -> str:
        kind = type(value)
        if kind is float and math.isnan(value):  # A container finds one only by its identity.
            place = self._nans.setdefault(id(value), (len(self._nans), value))[0]
            return f"nan {math.copysign(1, value)} {place}"
        if is_a_gpu(value):
            self.has_a_gpu = True
            return device_name(value)
        if kind in ATOMS:
            return kind.__name__ if depth is Depth.GUARDED else repr(value)
        if kind is tuple:  # Whether two equal ones are the same is an accident.
            return "tuple" if depth is Depth.GUARDED else self._each(value, depth)
        depth = _depth_for(value, depth)
        number = self._numbers.setdefault(id(value), len(self.objects))
        if number == len(self.objects):
            self.objects.append(value)
        if (number, depth) not in self._described:
            self._described.add((number, depth))
            self._waiting.append((value, depth))
            self._unguarded += depth is not Depth.GUARDED
            if self._unguarded > _MOST_UNGUARDED_OBJECTS:
                raise UncacheableTrace(
                    SkipReason.OPAQUE_OBJECT, "its code holds too many objects to compare"
                )
        return f"#{number}"

    def _each(self, values: Iterable[object], depth: Depth) -> str:
        return f"({', '.join([self._refer(value, depth) for value in values])})"

    def _about(self, label: str, obj: Any, depth: Depth) -> Iterator[Line]:
        kind = type(obj)
        if callable(obj) and (marks := dynamo_tables.marks_of(obj)):
            yield f"how Dynamo treats {stable_name(obj)}", self._each(marks, Depth.NAMED)
        if issubclass(kind, type):
            yield from self._about_class(obj)
        elif kind is types.FunctionType:
            yield f"the function {obj.__qualname__}", self._function_text(obj)
        elif issubclass(kind, types.ModuleType):
            yield f"the module {obj.__name__}", self._module_text(obj)
        else:
            type_text = self._refer(kind, Depth.NAMED)
            yield label, f"{type_text} {self._object_text(label, obj, depth)}"

    def _about_class(self, cls: type) -> Iterator[Line]:
        name = f"{cls.__module__}.{cls.__qualname__}"
        if not is_mutable(cls):
            yield f"the class {name}", name
            return
        members = {
            member: value for member, value in vars(cls).items() if member not in BOOKKEEPING
        }
        if issubclass(cls, enum.Flag) and "_value2member_map_" in members:
            members["_value2member_map_"] = _given_combinations(members["_value2member_map_"])
        ancestry = self._each((type(cls), *cls.__bases__), Depth.NAMED)
        # Dynamo puts its own constructor on each class of module that it meets.
        is_module = issubclass(cls, torch.nn.Module)
        listed = sorted(
            member for member in members if not (is_module and member in _MADE_AND_COPIED)
        )
        more = self._asked_about(cls) + self._pytree_text(cls)
        if "__subclasses__" in self._names and not is_library(str(cls.__module__)):
            more += self._each(type.__subclasses__(cls), Depth.NAMED)
        yield f"the class {name}", f"{name} {ancestry} {listed} {more}"
        is_a_record = issubclass(cls, _READ_UNNAMED) and not is_library(str(cls.__module__))
        for member in sorted(members):
            is_special = member.startswith("__") and member not in _MADE_AND_COPIED
            is_special |= is_a_record
            if is_special or member in self._names:
                yield f"{cls.__qualname__}.{member}", self._refer(members[member], Depth.NAMED)

    def _asked_about(self, owner: Any) -> str:
        """What is left out of a class or a function, unless the traced code asks for it."""
        asked = [
            about_the_source(owner, name)
            for name, ways in ABOUT_THE_SOURCE.items()
            if self._names & ways
        ]
        return self._each(asked, Depth.NAMED)

    def _pytree_text(self, cls: type) -> str:
        node = torch.utils._pytree.SUPPORTED_NODES.get(cls) if self._uses_pytrees else None
        return self._each([node.flatten_fn, node.unflatten_fn] if node else [], Depth.NAMED)

    def _function_text(self, function: types.FunctionType) -> str:
        held = [cell_contents(cell) for cell in function.__closure__ or ()]
        marks = sorted(fields_of(function).items())
        held += [mark for name, mark in marks if name in self._names or name.startswith("_")]
        # Of a library's closure, only the code and the switches count.
        if is_library_function(function):
            held = [value for value in held if type(value) in (types.FunctionType, bool)]
        else:  # Two functions may share a variable.
            held += function.__closure__ or ()
        module = function.__globals__.get("__name__")
        is_loaded = getattr(sys.modules.get(str(module)), "__dict__", None) is function.__globals__
        defaults = (function.__defaults__, *sorted((function.__kwdefaults__ or {}).items()))
        return (
            f"{module} {is_loaded} {function.__name__} {function.__qualname__} "
            f"{[name for name, _ in marks]} "
            f"{self.code_text(function.__code__, function.__globals__)} "
            f"{self._each((*defaults, *held), Depth.NAMED)} {self._asked_about(function)}"
        )

    def _module_text(self, module: types.ModuleType) -> str:
        """Not every version guards that an attribute is missing from a module."""
        members = vars(module) if type(module) is types.ModuleType else {}
        present = [
            name
            for name in sorted(self._names.intersection(members))
            if not issubclass(type(members[name]), types.ModuleType) and name[:2] != "__"
        ]
        hooks = [type(module), vars(module).get("__getattr__")]
        hooks = [] if is_library(module.__name__) else hooks
        is_loaded = sys.modules.get(module.__name__) is module
        return f"{module.__name__} {is_loaded} {present} {self._each(hooks, Depth.NAMED)}"

    def _object_text(self, label: str, obj: Any, depth: Depth) -> str:
        kind = type(obj)
        package = str(kind.__module__).partition(".")[0]
        held = Depth.NAMED if depth is Depth.GUARDED else depth
        if kind is types.CodeType:
            return self.code_text(obj, {})
        if kind in HOLDERS:
            return self._each((getattr(obj, name) for name in HOLDERS[kind]), held)
        if issubclass(kind, NATIVE_CALLABLES):
            owner = self._refer(getattr(obj, "__self__", None), Depth.GUARDED)
            return f"{getattr(obj, '__module__', '')} {obj.__qualname__} {owner}"
        if issubclass(kind, torch.Tensor):
            if depth in (Depth.WHOLE, Depth.RUN):
                raise UncacheableTrace(
                    SkipReason.OPAQUE_OBJECT, f"{label} is, or holds, one particular tensor"
                )
            return self._tensor_text(obj) if depth is Depth.GUARDED else ""
        if custom_ops.is_operator(obj):
            return str(obj)
        if package == "typing" or issubclass(kind, types.GenericAlias | types.UnionType):
            return f"{obj} {self._each(typing.get_args(obj), Depth.NAMED)}"
        if kind is dataclasses.Field:  # Dynamo reads these without sources.
            return self._each((getattr(obj, name) for name in _OF_A_FIELD), held)
        if issubclass(kind, torch._library.custom_ops.CustomOpDef):
            return str(obj._opoverload)  # Its graph has conditions on the rules that ran.
        if package == "triton":
            return fingerprint(obj, label)
        if issubclass(kind, torch._ops.OperatorBase) or (package == "numpy" and callable(obj)):
            return f"{getattr(obj, '__module__', '')} {getattr(obj, '__name__', '')}"
        if package == "numpy" and kind.__name__ != "ndarray":
            return "" if depth is Depth.GUARDED else repr(obj)
        if distributed.is_group_or_mesh(obj):
            return distributed.fingerprint_of_group_or_mesh(obj)
        if distributed.is_dtensor_spec(obj):
            # Its sizes are guarded as a tensor's, and may be dynamic.
            parts = (
                obj.mesh,
                obj.placements,
                obj.shard_order,
                getattr(obj.tensor_meta, "dtype", None),
            )
            return self._each(parts, Depth.WHOLE)
        if distributed.is_placement(obj):
            return f"{obj!r} {self._fields_text(obj, Depth.WHOLE)}"
        if issubclass(kind, logging.Logger):
            return f"{obj.name} {obj.getEffectiveLevel() if 'isEnabledFor' in self._names else ''}"
        if kind is contextvars.ContextVar:
            return f"{obj.name} {self._each(value_of(obj), held)}"
        if kind is weakref.ref:
            return self._refer(obj(), depth)
        if kind is types.CellType:
            return self._refer(cell_contents(obj), depth)
        if issubclass(kind, enum.Enum):
            fields = {
                name: value for name, value in fields_of(obj).items() if name != "_sort_order_"
            }
            return f"{list(fields)} {self._each(fields.values(), held)}"
        return f"{self._contents_text(label, obj, depth)} {self._fields_text(obj, depth)}"

    def _contents_text(self, label: str, obj: Any, depth: Depth) -> str:
        """What the object holds in the part of it that is written in C."""
        kind = type(obj)
        if issubclass(kind, dict | types.MappingProxyType):
            base: Any = next(
                (cls for cls in (collections.OrderedDict, dict) if isinstance(obj, cls)), kind
            )
            if is_a_namespace(obj, base):
                return ""
            if depth is not Depth.GUARDED:
                return self._each(list(base.items(obj)), depth)
            # A failed lookup is not always guarded, nor is the order of a dict that is copied.
            keys = lasting_keys(obj, base)
            self._keys += [(label, key) for key in keys if type(key) not in ATOMS]
            return str(list(map(stable_name, keys)))
        if depth is Depth.GUARDED:
            return ""
        for base in (list, tuple, collections.deque):
            if issubclass(kind, base):
                return self._each(list(base.__iter__(obj)), depth)
        if issubclass(kind, set | frozenset):
            return self._each(
                obj if has_a_fixed_order(obj) else sorted(obj, key=stable_name), depth
            )
        for base in (int, float, str, bytes):
            if issubclass(kind, base):
                return str(base.__repr__(obj))
        is_plain = kind in _WITHOUT_STATE_IN_C or not any(map(is_native, kind.__mro__[:-1]))
        if is_plain or (depth is Depth.NAMED and kind.__module__ not in _MODULES_OF_VALUES):
            return ""
        if kind.__module__ in _MODULES_OF_VALUES or kind.__name__ == "dict_keys":
            return repr(obj)
        if kind is re.Match:
            return self._each((obj.re, obj.string, obj.regs, obj.pos, obj.endpos), depth)
        try:
            return fingerprint(obj)
        except Unaccounted:
            raise UncacheableTrace(
                SkipReason.OPAQUE_OBJECT, f"{label} depends on a {kind.__qualname__}"
            ) from None

    def _fields_text(self, obj: object, depth: Depth) -> str:
        fields = fields_of(obj)
        is_module = issubclass(type(obj), torch.nn.Module)
        is_read_by_a_library = not is_module and is_library(str(type(obj).__module__))
        # Dynamo makes its own copy of such a context manager, from fields that have no sources.
        if issubclass(type(obj), torch.utils._contextlib._DecoratorContextManager):
            depth = Depth.RUN
        if depth is Depth.WHOLE or (depth is Depth.RUN and is_read_by_a_library):
            chosen = list(fields)  # A `repr` shows their order too.
        elif depth is Depth.RUN:
            for table in _MEMBERS_OF_A_MODULE if is_module else ():
                fields = {**fields.get(table, {}), **fields}
            chosen = sorted(self._run_names.intersection(fields))
        elif depth is Depth.NAMED and not is_module and obj is not os.environ:
            chosen = sorted(name for name in fields if name in self._names or name[:2] == "__")
        else:
            chosen = [name for name in ("__wrapped__",) if name in fields]
        held = Depth.NAMED if depth is Depth.GUARDED else depth
        text = f"{sorted(fields)} {self._each((fields[name] for name in chosen), held)}"
        for name in _HOOKS if is_module else ():
            text += self._each(list(fields.get(name, {}).values()), Depth.GUARDED)
        return text

    def _tensor_text(self, tensor: Any) -> str:
        if torch.nn.parameter.is_lazy(tensor):
            return "not initialised"
        marks = [
            f"{name} {sorted(map(repr, mark)) if isinstance(mark, set) else mark}"
            if "dynamo" in name
            else name
            for name, mark in sorted(fields_of(tensor).items())
            if "dynamo" in name or name in self._names
        ]
        if is_traceable_wrapper_subclass(tensor):  # Its storage is that of the tensors inside it.
            inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
            numbers = self._each(inner, Depth.GUARDED)
            return f"{tensor.requires_grad} {tensor.is_leaf} {marks} {numbers}"
        is_dense = tensor.layout is torch.strided and not tensor.is_nested
        address = tensor.untyped_storage()._cdata if is_dense else 0
        marks += unguarded_properties(tensor, self._names) if is_dense else []
        marks += [f"{tensor.storage_offset() * tensor.itemsize % _ALIGNMENT}"] if is_dense else []
        gradient = tensor.grad if tensor.is_leaf and tensor.requires_grad else None
        marks += (
            [str(gradient.dtype)] if gradient is not None and gradient.dtype != tensor.dtype else []
        )
        storage = self._storages.setdefault(address, len(self._storages))
        return (
            f"{tensor.dtype} {device_name(tensor.device)} {tensor.layout} {tensor.dim()} "
            f"{tensor.requires_grad} {tensor.is_leaf} {storage} {marks}"
        )


def _depth_for(value: object, depth: Depth) -> Depth:
    is_code = type(value) is types.FunctionType or issubclass(type(value), type | types.ModuleType)
    return Depth.NAMED if is_code else depth


def _given_combinations(flags: Mapping[int, Any]) -> tuple[Any, ...]:
    """A flag's class adds each combination that is made. These are the ones it cannot make."""
    return tuple(
        (number, flag)
        for number, flag in flags.items()
        if 0 <= number != flag._value_ or any(not name.endswith("_") for name in vars(flag))
    )
