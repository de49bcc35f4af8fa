"""Whose code an object is: that of Python, torch and Triton, or foreign."""

import functools
import sys
import sysconfig
import types
from typing import Any

_LIBRARIES = (
    *("torch", "triton", "functorch", "torchgen", "numpy", "sympy", "typing_extensions"),
    *("cachekit", "cachekit_plugins", "pybind11_builtins", "nanobind"),
)
_HOLD_NO_CODE = frozenset((type(None), bool, int, float, str))


@functools.cache
def is_library(module_name: str) -> bool:
    """Whether a module's code is settled by the versions of Python and torch."""
    package = module_name.partition(".")[0]
    if package not in sys.stdlib_module_names:
        # `namedtuple` generates a constructor in a namespace of its own.
        return package in _LIBRARIES or package.startswith("namedtuple_")
    path = getattr(sys.modules.get(package), "__file__", None)  # A user's file may shadow the name.
    return path is None or path.startswith(sysconfig.get_path("stdlib"))


def foreign_module(root: object) -> str | None:
    """The module of the foreign code that `root` is, or that it is a library's wrapper around.

    It goes through thousands of torch's rules at each start, so the common cases come first.
    """
    queue: list[Any] = [root]
    seen = set()
    for obj in queue:
        kind = type(obj)
        if kind in _HOLD_NO_CODE or id(obj) in seen:
            continue
        seen.add(id(obj))
        if kind is types.FunctionType:
            if not is_library(module := obj.__globals__.get("__name__") or ""):
                return module
            for cell in obj.__closure__ or ():
                try:  # noqa: SIM105
                    queue.append(cell.cell_contents)
                except ValueError:  # The cell is not assigned yet.
                    pass
        elif kind in (list, tuple):
            queue += obj
        elif kind in (functools.partial, functools.partialmethod):
            queue += (obj.func, *obj.args, *obj.keywords.values())
        elif kind in (types.MethodType, staticmethod, classmethod):
            # A method that `exec` made, with no module, belongs to whoever owns its class.
            has_module = "__name__" in getattr(obj.__func__, "__globals__", ("__name__",))
            queue.append(getattr(obj, "__self__", None))
            queue += [obj.__func__] if has_module or kind is not types.MethodType else []
        elif kind is property:
            queue += (obj.fget, obj.fset)
        elif kind is types.BuiltinFunctionType:
            if not is_library(module := obj.__module__ or "builtins"):
                return module
            # `MyFunction.apply` is bound to the user's class, and a pybind11 function to a record.
            if not type(obj.__self__).__name__.startswith("pybind11_detail_function_record"):
                queue.append(obj.__self__)
        elif kind.__module__ == "nanobind":  # Its functions are instances of one class.
            if not is_library(module := getattr(obj, "__module__", None) or "nanobind"):
                return module
        elif kind is functools._lru_cache_wrapper:
            queue.append(obj.__wrapped__)
        elif not is_library(module := str((obj if issubclass(kind, type) else kind).__module__)):
            return module
        elif issubclass(kind, type):
            is_a_record = issubclass(obj, tuple)  # `namedtuple` generates its methods.
            queue += () if is_exported(obj) or is_a_record else vars(obj).values()
        elif hasattr(kind, "__dataclass_fields__"):
            queue += getattr(obj, "__dict__", {}).values()
        elif issubclass(kind, tuple):
            queue += tuple.__iter__(obj)
    return None


def has_user_code(root: object) -> bool:
    return foreign_module(root) is not None


def is_exported(cls: type) -> bool:
    """Whether its module exports it. A class that was made at run time may hold anybody's code."""
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return is_native(cls) or module.get(cls.__name__) is cls


def is_mutable(cls: type) -> bool:
    immutable, on_the_heap = 1 << 8, 1 << 9
    return cls.__flags__ & (immutable | on_the_heap) == on_the_heap


def is_native(cls: type) -> bool:
    """Whether the class is written in C, where its instances may keep state of their own."""
    return not is_mutable(cls) or type(vars(cls).get("__new__")) is types.BuiltinFunctionType
