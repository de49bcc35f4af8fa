"""Looks into live objects without running their code."""

import enum
import os
import sys
import types
from typing import Any

import torch

ATOMS = frozenset(
    (
        *(type(None), bool, int, float, complex, str, bytes, range),
        *(type(...), type(NotImplemented)),
        *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
    )
)
NATIVE_CALLABLES = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.MethodWrapperType, types.ClassMethodDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
# Written by Python or by Dynamo as they go, or about the source's text and place.
BOOKKEEPING = frozenset(
    """__dict__ __weakref__ __module__ __doc__ __firstlineno__ __static_attributes__ __slotnames__
    __annotations__ __annotate_func__ __annotations_cache__ _abc_impl _autograd_function_id
    ___needs_generation_tag_patch ___needs_mutation_patch _dynamo_static_input_type
    _torchdynamo_wrapper_id""".split()  # noqa: SIM905
)


def fields_of(obj: object) -> dict[str, Any]:
    """Without running the object's own code."""
    try:
        fields = dict(object.__getattribute__(obj, "__dict__"))
    except AttributeError:
        fields = {}
    for cls in type(obj).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if type(slot) is types.MemberDescriptorType:
                try:
                    fields[name] = slot.__get__(obj)
                except AttributeError:
                    continue
    return {str(name): value for name, value in fields.items() if name not in BOOKKEEPING}


def cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ...


def is_a_namespace(mapping: Any, base: Any) -> bool:
    """The dict of a module or a class, or the environment. Each is described in its own way."""
    marks = ("__builtins__", "__spec__", "__module__")
    is_shared = mapping is sys.modules or mapping is getattr(os.environ, "_data", None)
    return is_shared or any(base.__contains__(mapping, mark) for mark in marks)


def stable_name(item: Any) -> str:
    kind = type(item)
    if kind in ATOMS or issubclass(kind, enum.Enum):
        return repr(item)
    if issubclass(kind, tuple):
        return str(list(map(stable_name, tuple.__iter__(item))))
    named: Any = item if issubclass(kind, (type, types.FunctionType, *NATIVE_CALLABLES)) else kind
    return f"{getattr(named, '__module__', '')} {named.__qualname__}"
