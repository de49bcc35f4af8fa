"""The whole state of one object, as the parts that a fingerprint goes on to read."""

import _thread
import ast
import collections
import contextvars
import decimal
import enum
import functools
import gc
import hashlib
import logging
import operator
import re
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cachekit_plugins.fingerprints import custom_ops, gpu, libraries, live_objects
from cachekit_plugins.fingerprints.live_objects import ATOMS, HOLDERS
from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.handles.tensors import storage_bytes

_TRITON_FIELDS = (
    *("fn", "do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug"),
    *("configs", "keys", "reset_to_zero", "restore_value", "kwargs", "value", "name"),
    *("num_warps", "num_stages", "num_ctas", "maxnreg"),
)
# These callbacks run while a kernel's call is traced, and the graph holds their results.
_TRITON_CALLBACKS = ("values", "early_config_prune", "perf_model", "configs_top_k", "pre_hook")
_WHOLE_IN_THEIR_REPR = re.compile(
    r"torch\.(dtype|device|layout|memory_format|qscheme|[fi]info|DispatchKeySet)"
    r"|torch\.(Sym(Int|Float|Bool)|fx\.node\.Node)"
    r"|types\.(GenericAlias|UnionType)|(typing|typing_extensions|sympy|numpy\.dtypes)\..*"
)
# Every key holds what users have put into the tables of rules. The counters decide nothing.
_KNOWN_BY_NAME = (
    ("torch._inductor.lowering", "lowerings"),
    ("torch._inductor.decomposition", "decompositions"),
    ("torch._dynamo.utils", "counters"),
    ("torch._inductor.virtualized", "V"),
    ("torch._inductor.virtualized", "ops"),
    ("sys", "stdout"),
    ("sys", "stderr"),
)
# torch 2.16 keeps here what it has traced of a pattern's function, which counts itself.
_PATTERN_MEMO = ("torch._inductor.pattern_matcher", "_SpecificPatternCache")


class Fields(dict[str, Any]):
    """The attributes of an object or a class, which code reads by their names."""


def _fields(*names: str) -> Callable[[Any], Iterable[Any]]:
    return lambda obj: [getattr(obj, name) for name in names]


def _pairs(base: Any) -> Callable[[Any], Iterable[Any]]:
    return lambda obj: [part for item in base.items(obj) for part in item]


def _memoised(function: Any) -> Iterable[Any]:
    """Return a cached function with its results, which may stem from an earlier state."""
    if not libraries.has_user_code(function.__wrapped__):
        return ()
    held = [referent for referent in gc.get_referents(function) if not isinstance(referent, type)]
    # A bounded cache has already given its keys and results, and its dict holds only their links.
    is_bounded = function.cache_info().maxsize is not None
    return [referent for referent in held if not (is_bounded and _holds_links(referent))]


def _holds_links(table: object) -> bool:
    values = table.values() if type(table) is dict else ()
    return any(type(link).__name__ == "_lru_list_elem" for link in values)


# How to read the part of an object that is kept in C. No other native class is accounted for.
_NATIVE_STATE: dict[type, Callable[[Any], Iterable[Any]]] = {
    **dict.fromkeys((object, types.SimpleNamespace, _thread._local), _fields()),
    **dict.fromkeys((_thread.LockType, _thread.RLock), _fields()),
    **{base: base.__iter__ for base in (list, tuple, set, frozenset)},
    collections.deque: lambda queue: [queue.maxlen, *collections.deque.__iter__(queue)],
    **{base: _pairs(base) for base in (dict, collections.OrderedDict, types.MappingProxyType)},
    **{
        base: lambda obj, base=base: [base.__repr__(obj)]
        for base in (int, float, str, bytes, bytearray, decimal.Decimal)
    },
    **dict.fromkeys(
        (operator.attrgetter, operator.itemgetter, collections._tuplegetter),  # type: ignore[attr-defined]
        lambda obj: obj.__reduce__()[1],
    ),
    **{holder: _fields(*names) for holder, names in HOLDERS.items()},
    collections.defaultdict: _fields("default_factory"),
    contextvars.ContextVar: live_objects.value_of,
    functools._lru_cache_wrapper: _memoised,
    weakref.ref: lambda reference: [reference()],
}


def without_order(value: Any) -> Any:
    """A set of plain or named values as a list that every process agrees on. Else `value`."""
    if type(value) not in (set, frozenset):
        return value
    is_plain = all(type(item) in ATOMS or _is_whole_in_its_repr(item) for item in value)
    if is_plain:
        return sorted(value, key=repr)
    by_name = {_name_in_a_set(item): item for item in value}
    is_distinct = len(by_name) == len(value) and "" not in by_name
    return [by_name[name] for name in sorted(by_name)] if is_distinct else value


def _name_in_a_set(item: Any) -> str:
    if type(item) in ATOMS or custom_ops.is_operator(item):
        return repr(item)
    if type(item) is tuple:
        names = list(map(_name_in_a_set, item))
        return str(names) if all(names) else ""
    if issubclass(type(item), enum.Enum):
        return f"{type(item).__qualname__}.{item._name_}"
    is_named = issubclass(type(item), (type, types.FunctionType, *live_objects.NATIVE_CALLABLES))
    return f"{getattr(item, '__module__', '')}.{item.__qualname__}" if is_named else ""


def parts(obj: Any) -> Iterator[Any]:
    kind, torch = type(obj), sys.modules.get("torch")
    package = str(kind.__module__).partition(".")[0]
    if name := _name_if_known(obj):
        yield name
    elif _is_whole_in_its_repr(obj):
        yield from (repr(obj), *_foreign_in_a_type_hint(obj))
    elif package == "triton" and hasattr(obj, "__dict__"):
        yield from _triton_parts(obj)
    elif torch is None:  # The program uses Triton alone.
        yield from _state(obj)
    elif issubclass(kind, torch._library.custom_ops.CustomOpDef):
        yield obj._opoverload
    elif custom_ops.is_operator(obj):
        yield str(obj)
        for overload in custom_ops.overloads(obj) if custom_ops.is_custom(obj) else ():
            yield from custom_ops.rules_of(overload)
    elif issubclass(kind, torch._ops.HigherOrderOperator):
        yield from (kind, obj.name())
    elif issubclass(kind, torch.Tensor):
        yield from _tensor_parts(obj)
    elif package == "numpy" and hasattr(obj, "tobytes") and not obj.dtype.hasobject:
        yield from (str(obj.dtype), obj.shape, hashlib.sha256(obj.tobytes()).digest())
        yield from () if obj.flags.c_contiguous else obj.strides
    elif package == "numpy" and callable(obj):
        name = f"numpy.{getattr(obj, '__module__', '')}.{obj.__name__}"
        if not libraries.is_self_contained(name):
            raise Unaccounted(name)
        yield name
    elif is_device_properties(obj):
        yield gpu.model_of(obj)
    elif kind in (logging.Logger, logging.RootLogger):
        yield obj.getEffectiveLevel()
    else:
        yield from _state(obj)


def is_kernel(obj: object) -> bool:
    """Triton reads such a function's source, and never calls it."""
    return any(base.__name__ in ("JITCallable", "KernelInterface") for base in type(obj).__mro__)


def _triton_parts(obj: Any) -> Iterator[Any]:
    if is_kernel(obj) or type(obj).__name__ == "Config":
        yield from (vars(obj).get(name) for name in (*_TRITON_FIELDS, *_TRITON_CALLBACKS))
        # Triton compiles the source, which has more than the bytecode, such as `: tl.constexpr`.
        yield from [ast.dump(ast.parse(obj.src))] if hasattr(obj, "src") else ()
    else:
        yield from (type(obj).__module__, vars(obj))


def is_device_properties(obj: object) -> bool:
    """They count by the GPU's model. What sets a card apart counts only for code that names it."""
    return type(obj).__name__ in ("_CudaDeviceProperties", "_XpuDeviceProperties")


def launched_kernel(kernel: Any) -> Any:
    """What counts of a Triton kernel once its call is in a graph."""
    if not hasattr(kernel, "configs"):
        return kernel
    configs = [config.all_kwargs() for config in kernel.configs]
    return [configs, [vars(kernel).get(name) for name in _TRITON_FIELDS if name != "configs"]]


def tensor_digest(tensor: Any) -> str:
    import torch
    from torch._subclasses.fake_tensor import unset_fake_temporarily
    from torch.utils._python_dispatch import _disable_current_modes

    with unset_fake_temporarily(), _disable_current_modes():
        data = tensor.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format)
        return hashlib.sha256(storage_bytes(data.untyped_storage())).hexdigest()[:40]


def _name_if_known(obj: object) -> str | None:
    for module, name in _KNOWN_BY_NAME:
        if getattr(sys.modules.get(module), name, None) is obj:
            return name
    kind = type(obj)
    return kind.__name__ if (kind.__module__, kind.__name__) == _PATTERN_MEMO else None


def _is_whole_in_its_repr(obj: object) -> bool:
    kind = type(obj)
    is_pybind_enum = "__entries" in vars(kind) and libraries.is_library(kind.__module__)
    return is_pybind_enum or bool(
        _WHOLE_IN_THEIR_REPR.fullmatch(f"{kind.__module__}.{kind.__name__}")
    )


def _foreign_in_a_type_hint(hint: object) -> Iterator[Any]:
    """The text of a union or a generic alias has only the names of these."""
    inner = (*getattr(hint, "__args__", ()), *getattr(hint, "__metadata__", ()))
    for part in (getattr(hint, "__origin__", None), *inner):
        if _is_whole_in_its_repr(part):
            yield from _foreign_in_a_type_hint(part)
        elif libraries.has_user_code(part):
            yield part


def _state(obj: Any) -> Iterator[Any]:
    kind = type(obj)
    if kind not in _NATIVE_STATE and not (libraries.is_native(kind) and issubclass(kind, tuple)):
        yield kind
    for cls in kind.__mro__:
        if cls in _NATIVE_STATE:
            contents = list(_NATIVE_STATE[cls](obj))
            yield from (len(contents), *contents)
        elif libraries.is_native(cls) and not issubclass(cls, tuple) and cls.__module__ != "typing":
            raise Unaccounted(f"the native state of a {kind.__module__}.{kind.__qualname__}")
    if issubclass(kind, _thread._local):
        yield Fields(_thread._local.__getattribute__(obj, "__dict__"))
    elif kind not in _NATIVE_STATE or kind.__dictoffset__:
        yield Fields(live_objects.fields_of(obj))


def _tensor_parts(tensor: Any) -> Iterator[Any]:
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_quantized:
        raise Unaccounted(f"the contents of a {type(tensor).__qualname__}")
    yield from (tensor.dtype, tuple(tensor.shape), tensor.device, tensor.requires_grad)
    yield from (tensor.stride() if tensor.layout is torch.strided else None, vars(tensor))
    if not tensor.is_meta:
        yield tensor_digest(tensor)
