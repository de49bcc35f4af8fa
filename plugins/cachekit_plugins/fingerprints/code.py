"""A digest of live Python objects that follows what their code can reach.

It covers bytecode, constants, defaults, closures, globals and callees. It leaves out file names,
line numbers and addresses, so the same code in another folder or below a new comment agrees.
"""

import contextlib
import contextvars
import dataclasses
import dis
import enum
import functools
import gc
import hashlib
import importlib
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cachekit import Refused
from cachekit_plugins.fingerprints import custom_ops
from cachekit_plugins.handles.tensors import storage_bytes

_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis))
_LIBRARIES = ("torch", "triton", "functorch", "numpy", "sympy", "typing_extensions", "cachekit")
_OUTPUT_ONLY = ("logging", "_io")
_DESCRIBED_BY_REPR = ("torch", "decimal", "fractions", "datetime", "re", "sympy", "operator")
_MAX_OBJECTS = 200_000
_CLASS_BOOKKEEPING = (
    *("__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__"),
    *("_abc_impl", "__slotnames__", "__annotations__", "_autograd_function_id"),
)
_TRITON_FIELDS = (
    *("fn", "do_not_specialize", "do_not_specialize_on_alignment", "noinline", "debug"),
    *("configs", "keys", "reset_to_zero", "restore_value", "values", "early_config_prune"),
    *("kwargs", "num_warps", "num_stages", "num_ctas", "maxnreg", "value"),
)


def fingerprint(root: object) -> str:
    hasher = hashlib.sha256()
    queue: list[Any] = [root]  # Also keeps each object alive, and so its id unique.
    numbers = {id(root): 0}
    for obj in queue:
        for part in _parts(obj):
            if type(part) in _ATOMS:
                hasher.update(f"{part!r},".encode("utf-8", "backslashreplace"))
                continue
            if id(part) not in numbers:
                numbers[id(part)] = len(queue)
                queue.append(part)
            hasher.update(b"#%d," % numbers[id(part)])
        hasher.update(b";")
        if len(queue) > _MAX_OBJECTS:
            raise Refused(f"custom code reaches more than {_MAX_OBJECTS} objects")
    return hasher.hexdigest()[:40]


@functools.cache
def is_library(module_name: str) -> bool:
    """Whether a module's code is settled by the versions of Python and torch."""
    package = module_name.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    path = getattr(sys.modules.get(package), "__file__", None)  # A user's file may shadow the name.
    return path is None or path.startswith(sysconfig.get_path("stdlib"))


def is_library_function(function: types.FunctionType) -> bool:
    """By its globals, since `functools.wraps` copies `__module__`."""
    return is_library(str(function.__globals__.get("__name__")))


def _parts(obj: Any) -> Iterator[Any]:
    kind = type(obj)
    yield kind.__qualname__ if is_library(kind.__module__) else kind
    if isinstance(obj, (*_ATOMS, enum.Enum)):
        yield repr(obj)
    elif isinstance(obj, list | tuple):
        yield from obj
    elif isinstance(obj, set | frozenset):
        yield from sorted(obj, key=lambda item: getattr(item, "__qualname__", None) or repr(item))
    elif isinstance(obj, dict | types.MappingProxyType):
        for item in list(obj.items()):
            yield from item
    elif isinstance(obj, types.CodeType):
        yield from (obj.co_code, obj.co_consts, obj.co_names, obj.co_varnames, obj.co_freevars)
        yield from (obj.co_argcount, obj.co_kwonlyargcount, obj.co_flags)
        yield getattr(obj, "co_exceptiontable", None)
    elif isinstance(obj, types.FunctionType):
        yield from _function_parts(obj)
    elif isinstance(obj, type):
        yield from _class_parts(obj)
    elif isinstance(obj, types.ModuleType):
        yield obj.__name__
    elif isinstance(obj, types.MethodType):
        yield from (obj.__func__, obj.__self__)
    elif isinstance(obj, staticmethod | classmethod):
        yield obj.__func__
    elif isinstance(obj, property):
        yield from (obj.fget, obj.fset)
    elif isinstance(obj, functools.partial):
        yield from (obj.func, obj.args, obj.keywords)
    else:
        yield from _instance_parts(obj)


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    # Of a library's function, only what it closes over: that may be the user's.
    reached = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            reached.append(cell.cell_contents)
    if is_library_function(function):
        yield function.__qualname__
        yield from (value for value in reached if callable(value) or _is_record(value))
        return

    codes = list(nested_code(function.__code__))
    names = sorted({name for code in codes for name in code.co_names})
    reached += _attributes(function.__globals__, global_names(function.__code__))
    reached += _imported_modules(codes, function.__globals__)
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__, vars(function))
    seen = set()
    for value in reached:
        yield value
        # Of the user's modules, only what this code names: `helpers.scale`, but not all of it.
        if isinstance(value, types.ModuleType) and not is_library(value.__name__):
            reached += [] if id(value) in seen else _attributes(vars(value), names)
            seen.add(id(value))

    words = [const for code in codes for const in code.co_consts if isinstance(const, str)]
    if "ops" in names:
        yield from custom_ops.named_in([*names, *words])
    if "environ" in names or "getenv" in names:
        yield from (os.environ.get(word) for word in words if word.isidentifier())


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from nested_code(const)


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """Of nested code too. Without those that start with `__`, such as the ones Dynamo makes."""
    steps = (step for one in nested_code(code) for step in dis.get_instructions(one))
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return tuple(sorted(name for name in loaded if not name.startswith("__")))


def _attributes(scope: Mapping[str, Any], names: Iterable[str]) -> list[Any]:
    return [scope[name] for name in names if name in scope and not name.startswith("__")]


def _imported_modules(codes: list[types.CodeType], scope: dict[str, Any]) -> list[Any]:
    """What `import` statements inside the function load. Tracing it would import them too."""
    modules = []
    for code in codes:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname != "IMPORT_NAME":
                continue
            level, members = steps[index - 2].argval, steps[index - 1].argval
            if level or not is_library(step.argval):
                with contextlib.suppress(ImportError):
                    modules.append(importlib.__import__(step.argval, scope, {}, members, level))
    return modules


def _class_parts(cls: type) -> Iterator[Any]:
    yield cls.__qualname__
    exported = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
    if is_library(cls.__module__) and (exported or cls.__module__ == "builtins"):
        return
    yield cls.__bases__
    for name, value in list(vars(cls).items()):
        # A class that a library made on the spot counts only for the code that it closes over.
        is_code = isinstance(value, types.FunctionType | staticmethod | classmethod)
        if name not in _CLASS_BOOKKEEPING and (is_code or not is_library(cls.__module__)):
            yield from (name, value)


def _is_record(obj: object) -> bool:
    return isinstance(obj, types.SimpleNamespace) or dataclasses.is_dataclass(obj)


def _instance_parts(obj: Any) -> Iterator[Any]:
    import torch

    package = type(obj).__module__.partition(".")[0]
    if isinstance(obj, torch._library.custom_ops.CustomOpDef):
        yield obj._opoverload
    elif custom_ops.is_operator(obj):
        yield str(obj)
        for overload in custom_ops.overloads(obj) if custom_ops.is_custom(obj) else ():
            traced, run_time = custom_ops.describe(overload)
            # A device's kernel runs in the compiler only on constants. Its globals are often
            # caches and workspaces that differ between runs, so only its own code counts.
            yield from (traced, [getattr(kernel, "__code__", None) for kernel in run_time])
    elif isinstance(obj, torch.Tensor):
        yield from _tensor_parts(obj)
    elif package == "triton" and hasattr(obj, "__dict__"):
        yield from (vars(obj).get(name) for name in _TRITON_FIELDS)
    elif package == "numpy" and hasattr(obj, "tobytes"):
        yield from (str(obj.dtype), obj.shape, hashlib.sha256(obj.tobytes()).digest())
    elif not is_library(package) or _is_record(obj) or isinstance(obj, torch.nn.Module):
        slots = [name for cls in type(obj).__mro__ for name in vars(cls).get("__slots__", ())]
        yield from (getattr(obj, "__dict__", None), [getattr(obj, name, None) for name in slots])
    elif isinstance(obj, types.BuiltinFunctionType):
        yield from (obj.__qualname__, obj.__self__)  # `MyFunction.apply` is bound to the class.
    elif isinstance(obj, contextvars.ContextVar):
        yield obj.get(None)
    elif package not in _OUTPUT_ONLY:
        if callable(obj):  # Such as `torch.Tensor.sin` or `numpy.exp`.
            yield str(getattr(obj, "__name__", ""))
        if package in _DESCRIBED_BY_REPR and " 0x" not in repr(obj):
            yield repr(obj)
        # Of a library's object, the values and the code that it holds, but not its machinery.
        held = vars(obj).values() if hasattr(obj, "__dict__") else gc.get_referents(obj)
        yield from (value for value in list(held) if type(value) in _ATOMS or callable(value))


def _tensor_parts(tensor: Any) -> Iterator[Any]:
    import torch
    from torch._subclasses.fake_tensor import unset_fake_temporarily
    from torch.utils._python_dispatch import _disable_current_modes

    yield from (str(tensor.dtype), str(tensor.shape), tensor.device.type)
    if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta:
        with unset_fake_temporarily(), _disable_current_modes():
            data = tensor.detach().to_dense().cpu().clone(memory_format=torch.contiguous_format)
            yield hashlib.sha256(storage_bytes(data.untyped_storage())).digest()
