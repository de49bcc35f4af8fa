"""How to look into a live object without running its code. Graphs, traces and vLLM share this."""

import contextlib
import contextvars
import functools
import re
import types
from typing import Any

ATOMS = frozenset(
    (type(None), bool, int, float, complex, str, bytes, range, type(...), type(NotImplemented))
)
NATIVE_CALLABLES = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MethodWrapperType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
# Python or Dynamo write these as they go, or they describe the source's text and place.
BOOKKEEPING = frozenset(
    """__dict__ __weakref__ __module__ __doc__ __firstlineno__ __static_attributes__ __slotnames__
    __annotations__ __annotate_func__ __annotations_cache__ _abc_impl _autograd_function_id
    ___needs_generation_tag_patch ___needs_mutation_patch _dynamo_static_input_type
    _torchdynamo_wrapper_id __dynamo_disable __classdictcell__""".split()  # noqa: SIM905
)
# These attributes are the whole state of each of these classes.
HOLDERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
}


def is_code(obj: object) -> bool:
    """Whether it can be called, or is a descriptor such as a property."""
    return callable(obj) or hasattr(type(obj), "__get__")


def fields_of(obj: object) -> dict[str, Any]:
    """Its instance attributes and slots."""
    try:
        fields = dict(object.__getattribute__(obj, "__dict__"))
    except AttributeError:
        fields = {}
    for cls in type(obj).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    fields[name] = slot.__get__(obj)
    return fields


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is not assigned yet.
            values[name] = cell.cell_contents
    return values


def value_of(variable: contextvars.ContextVar[Any]) -> tuple[Any, ...]:
    """What it holds here or else its default, if it has either."""
    try:
        return (variable.get(),)
    except LookupError:
        return ()
