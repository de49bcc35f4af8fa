"""What Dynamo and AOTAutograd read of an object by themselves, so that no traced code names it."""

import importlib.metadata
import importlib.util
import sys
import types
from collections.abc import Iterator, Set
from typing import Any

from cachekit_plugins.fingerprints import dynamo_tables, libraries
from cachekit_plugins.fingerprints.live_objects import ATOMS, fields_of

# Dynamo runs these methods, and does not trace them.
_RUN_AS_THEY_ARE = ("__instancecheck__", "__subclasscheck__", "__subclasshook__")
_RUN_BY_AOT = {"_allowed_callable_ids", "_nonstrict_trace_callable_ids", "_leaf_function_ids"}
_MARKS = ("_dynamo_", "_has_dynamo_", "_specialize_on")
LOOKUPS: dict[str, Any] = {
    it.__name__: it for it in (importlib.util.find_spec, importlib.metadata.version)
}
_OF_PROTOCOLS = ("__", "_is_protocol", "_is_runtime_protocol", "_abc_")
_FOLDED = (sys.getrecursionlimit, getattr(sys, "get_int_max_str_digits", None))
_SET_BY_DYNAMO = "_dynamo_static_input_type"


def layout_of(tensor: Any, storages: dict[int, int]) -> str:
    """`storages` numbers those met so far, since code for tensors that share one differs."""
    text = f"{tensor.dtype} {tensor.shape} {tensor.requires_grad} {tensor.layout}"
    if tensor.layout is not sys.modules["torch"].strided:
        return text
    storage = storages.setdefault(tensor.untyped_storage()._cdata, len(storages))
    view = (tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg())
    return f"{text} {view} in storage {storage} of {tensor.untyped_storage().nbytes()} bytes"


def linked_to(tensor: Any) -> list[Any]:
    """The base of overlapping views may become an input of the graph, and so may a gradient."""
    has_a_gradient = tensor.is_leaf or tensor.retains_grad
    return [tensor.is_leaf, tensor._base, tensor.grad if has_a_gradient else None]


def split_fields(tensor: Any) -> tuple[list[str], dict[str, Any]]:
    """Return what `mark_dynamic` and its like have said of a tensor, and its other fields."""
    fields = fields_of(tensor)
    marks = [
        f"{name} {sorted(map(str, value)) if type(value) is set else value}"
        for name, value in sorted(fields.items())
        if name.startswith(_MARKS) and name != _SET_BY_DYNAMO
    ]
    return marks, {name: it for name, it in fields.items() if not name.startswith(_MARKS)}


def dispatches(tensor: Any) -> bool:
    """Whether its class gives operators a meaning of its own, as a quantised weight does."""
    torch = sys.modules["torch"]
    return type(tensor).__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def registered_for(obj: Any) -> Iterator[Any]:
    """What torch's tables hold for a function or a class, and what a class keeps for Dynamo."""
    for mark in dynamo_tables.marks_of(obj):
        yield mark if type(mark) is str or libraries.has_user_code(mark) else "torch's own"
    if any(obj is it for it in _FOLDED):
        yield obj()
    if not issubclass(type(obj), type):
        return
    if issubclass(obj, tuple):
        yield getattr(obj.__new__, "__defaults__", None)
    node = sys.modules["torch"].utils._pytree.SUPPORTED_NODES.get(obj)
    if node and not libraries.is_library_class(obj):
        yield from (node.flatten_fn, node.unflatten_fn)


def settings_of_a_context(obj: Any) -> list[str]:
    """Dynamo copies the settings of torch's context managers, such as `autocast`, by itself."""
    is_torchs = any(base.__module__.startswith("torch.") for base in type(obj).__mro__)
    fields = fields_of(obj) if is_torchs and hasattr(type(obj), "__enter__") else {}
    plain = (*ATOMS, sys.modules["torch"].dtype)
    return [f"{name}={it}" for name, it in fields.items() if type(it) in plain]


def behind_properties(obj: Any, names: Set[str]) -> list[str]:
    """Dynamo knows that a property such as `Parameter.kind` stands for the field `_kind`."""
    is_known_to_dynamo = libraries.is_library_class(type(obj))
    return [it for it in fields_of(obj) if it.lstrip("_") in names] if is_known_to_dynamo else []


def overrides(obj: Any) -> list[str]:
    """Dynamo asks whether a library's method is replaced, before it stands in for that method."""
    is_class = issubclass(type(obj), type)
    bases = filter(libraries.is_library_class, (obj if is_class else type(obj)).__mro__)
    inherited = [vars(base) for base in bases]
    own = (name for name in (vars if is_class else fields_of)(obj) if not name.startswith("__"))
    return [name for name in own if any(callable(it.get(name)) for it in inherited)]


def members_of_a_protocol(cls: type) -> list[str]:
    """`isinstance` asks an object for each of these."""
    protocols = [vars(base) for base in cls.__mro__ if vars(base).get("_is_protocol")]
    names = (name for it in protocols for name in (*it, *it.get("__annotations__", ())))
    public = [name for name in names if not name.startswith(_OF_PROTOCOLS)]
    return [*public, *vars(cls).get("__protocol_attrs__", ())]


def is_run_untraced(function: types.FunctionType) -> bool:
    """Whether a compile calls this foreign function for real."""
    if "_dynamo_marked_constant" in vars(function):
        # The constant functions of transformers only ask what is installed, and are taken on trust.
        return not libraries.module_of(function).startswith("transformers.")
    is_in_the_graph = any(it in _RUN_BY_AOT for it in dynamo_tables.marks_of(function))
    return is_in_the_graph or function.__name__ in _RUN_AS_THEY_ARE


def what_is_installed(function: str, arguments: list[str]) -> Any:
    """Dynamo calls these two functions of `importlib`, and takes the result for a constant."""
    try:
        return LOOKUPS[function](*arguments)
    except (ImportError, ValueError) as error:
        return type(error).__name__


def global_hooks() -> list[Any]:
    """These run around the call of every module."""
    module = sys.modules["torch.nn.modules.module"]
    return [[*module._global_forward_pre_hooks.values()], [*module._global_forward_hooks.values()]]
