"""Looks into live objects without running their code."""

import collections
import enum
import importlib.machinery
import operator
import os
import re
import sys
import types
from collections.abc import Callable, Collection
from typing import Any

import torch

from cachekit_plugins.fingerprints import live_objects
from cachekit_plugins.fingerprints.live_objects import BOOKKEEPING, NATIVE_CALLABLES

ATOMS = live_objects.ATOMS | {
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
    torch.Size,
}
CONSTANT_PREFIX = "constant_result_of_"  # Such a global holds what `assume_constant_result` gave.
ADDED_GLOBALS = re.compile(rf"__\w*(?<!__)|{CONSTANT_PREFIX}\w+|__warningregistry__")
_ADDED_FIELDS = frozenset(name for name in BOOKKEEPING if not name.endswith("__"))
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def _plain_name(name: object) -> str:
    """`fully_shard` names its fields with a uuid that is drawn when torch is imported."""
    text = str(name)
    return _UUID.sub("", text) if text.startswith("__composable_api_") else text


def fields_of(obj: object) -> dict[str, Any]:
    """Return an object's fields without running its code."""
    fields = live_objects.fields_of(obj).items()
    return {_plain_name(name): value for name, value in fields if name not in BOOKKEEPING}


def cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ...


def is_a_namespace(mapping: Any, base: Any) -> bool:
    """The dict of a module or a class, or the environment. Each is described in its own way."""
    if mapping is sys.modules or mapping is getattr(os.environ, "_data", None):
        return True
    if base is types.MappingProxyType:
        return "__module__" in mapping and "__doc__" in mapping
    spec, name = base.get(mapping, "__spec__"), base.get(mapping, "__name__")
    names = (spec.name if type(spec) is importlib.machinery.ModuleSpec else None, name)
    modules = (sys.modules.get(it) for it in names if type(it) is str)
    return any(getattr(module, "__dict__", None) is mapping for module in modules)


def lasting_keys(mapping: Any, base: Any) -> list[Any]:
    """Its keys, without those that Dynamo adds to the globals or the fields that it may be."""
    is_a_scope = base.__contains__(mapping, "__builtins__")
    return [
        key
        for key in base.keys(mapping)
        if type(key) is not str
        or not (ADDED_GLOBALS.fullmatch(key) if is_a_scope else key in _ADDED_FIELDS)
    ]


def outward_shape(value: Any) -> str:
    """What a guard on a type, a length or a constant would have compared."""
    if isinstance(value, torch.Tensor):
        return f"{value.shape} {value.layout is torch.strided and value.stride()}"
    sized = (tuple, list, set, frozenset, collections.deque)
    lengths = [base.__len__(value) for base in sized if issubclass(type(value), base)]
    return repr(value) if type(value) in ATOMS else str(lengths)


def unguarded_properties(tensor: Any, names: Collection[str]) -> list[str]:
    """Those that the traced code names, of the ones that Dynamo folds into constants."""
    return [
        f"{asked} {read(tensor)}"
        for group, read in _TENSOR_PROPERTIES.items()
        if (asked := [name for name in group if name in names])
    ]


def address_mark(tensor: Any, source: Any) -> str | None:
    """Whether CUDA graphs take its address for fixed. Dynamo marks a model's own as it traces."""
    is_models = (
        isinstance(tensor, torch.nn.Parameter) or source.guard_source.is_unspecialized_nn_module()
    )
    return getattr(tensor, "_dynamo_static_input_type", "unguarded" if is_models else None)


def _base_of(tensor: Any) -> object:
    base = tensor._base
    return base is not None and (outward_shape(base), base.dtype, base.requires_grad)


def _place_in_storage(tensor: Any) -> object:
    return tensor.storage_offset(), tensor.untyped_storage().nbytes()


_BY_STORAGE = (
    *("storage", "untyped_storage", "_typed_storage", "storage_offset", "sym_storage_offset"),
    *("as_strided", "as_strided_", "as_strided_copy", "as_strided_scatter", "set_", "resize_"),
)
_TENSOR_PROPERTIES: dict[tuple[str, ...], Callable[[Any], object]] = {
    ("_base", "_is_view"): _base_of,
    (*_BY_STORAGE, "_base", "is_set_to"): _place_in_storage,
    ("_version",): lambda tensor: tensor.is_inference() or tensor._version,
    ("grad_fn",): lambda tensor: type(tensor.grad_fn).__name__,
    **{(name,): operator.methodcaller(name) for name in ("is_inference", "is_pinned", "is_shared")},
    **{
        (name,): lambda tensor, name=name: getattr(tensor, name, None)
        for name in ("retains_grad", "output_nr")
    },
}
DESCRIBED_PROPERTIES = frozenset(name for group in _TENSOR_PROPERTIES for name in group)


def current_gpu() -> int:
    """This does not start CUDA."""
    return int(torch.cuda.current_device()) if torch.cuda.is_initialized() else 0


def is_a_gpu(value: Any) -> bool:
    return type(value) is torch.device and value.index is not None


def is_the_current_gpu(value: Any) -> bool:
    return is_a_gpu(value) and value.type == "cuda" and value.index == current_gpu()


def device_name(device: Any) -> str:
    """A trace is for any GPU, as long as that is the current one."""
    return "the current GPU" if is_the_current_gpu(device) else str(device)


def stable_name(item: Any) -> str:
    kind = type(item)
    if kind is torch.device:
        return device_name(item)
    if kind in ATOMS or issubclass(kind, enum.Enum):
        return repr(_plain_name(item) if kind is str else item)
    if issubclass(kind, tuple):
        return str(list(map(stable_name, tuple.__iter__(item))))
    if kind is frozenset:
        return str(sorted(map(stable_name, item)))
    named: Any = item if issubclass(kind, (type, types.FunctionType, *NATIVE_CALLABLES)) else kind
    return f"{getattr(named, '__module__', '')} {named.__qualname__}"


def global_named(name: str) -> Any:
    """The loaded class, or the member of an enum, that has this name. Else None."""
    module, _, path = name.partition(" ")
    found = sys.modules.get(module)
    for step in path.split("."):
        members = getattr(found, "__dict__", {})
        found = members.get("_member_map_", members).get(step)
    return found if issubclass(type(found), type | enum.Enum) else None


def name_of_global(obj: Any) -> str | None:
    is_a_member = issubclass(type(obj), enum.Enum)
    if not (is_a_member or issubclass(type(obj), type)):
        return None
    name = f"{stable_name(type(obj))}.{obj._name_}" if is_a_member else stable_name(obj)
    return name if global_named(name) is obj else None
