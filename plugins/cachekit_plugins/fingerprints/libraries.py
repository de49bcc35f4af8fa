"""Which code belongs to Python and torch, and which of that depends only on its arguments."""

import contextlib
import functools
import re
import sys
import sysconfig
import types
from typing import Any

_LIBRARIES = ("torch", "triton", "functorch", "numpy", "sympy", "typing_extensions", "cachekit")

_HOLD_NO_CODE = frozenset((type(None), bool, int, float, str))

# These read only their arguments, and state that is in every graph's key. A name that is missing
# here costs a hit, and never a result.
_SELF_CONTAINED = re.compile(
    r"""
    builtins\.(?!(open|input|eval|exec|compile|__import__|globals|breakpoint|id|hash)$).*
    | _?(abc|bisect|cmath|collections|contextlib|contextvars|copy|dataclasses|decimal|enum)\..*
    | _?(fractions|functools|heapq|itertools|json|math|numbers|operator|re|reprlib|string)\..*
    | _?(struct|textwrap|types|typing|typing_extensions|warnings|sympy)\..*
    | argparse\.(Namespace|_AttributeHolder) | _thread\._local | datetime\.timedelta
    | logging\.(debug|info|warning|error|exception)
    | numpy\.(?!.*(random|load|fromfile|fromtxt|fromregex|memmap|get[a-z_]+$)).*
    | triton\.(language\..*|runtime\.(jit|autotuner)\..*|cdiv|next_power_of_2)
    | torch\._VariableFunctionsClass\.(?!from_file).*
    | torch\.(Tensor|Size|Sym[A-Z]\w+|sym_\w+|dtype|device|layout|memory_format|[fi]info|Tag)(\..*)?
    | torch\.(DispatchKey\w*|_utils\._(get|set)_obj_state)
    | torch\.(_check\w*|_assert|is_tensor|(is|get)_autocast\w+|get_default_(dtype|device))
    | torch\.(is_grad_enabled|is_inference_mode_enabled|are_deterministic_algorithms_enabled)
    | torch\._C\.(_nn|_fft|_linalg|_special|_functorch|_?Tensor\w+|_Function\w+|DispatchKey\w*)\b.*
    | torch\._C\.(_AutoDispatch\w+|_?Disable\w+|_(Ex|In)cludeDispatchKeyGuard|Tag)\b.*
    | torch\._C\.(_disabled_torch_(function|dispatch)_impl|_log_api_usage_once)
    | torch\.(amp|autograd|cuda\.amp|cpu\.amp|fft|functional|fx|library|linalg|nn|overrides)\..*
    | torch\.(return_types|special|_decomp|_functorch|_higher_order_ops|_inductor|_jit_internal)\..*
    | torch\.(_library|_meta_registrations|_ops|_prims|_prims_common|_refs|_subclasses|_tensor)\..*
    | torch\.utils\.(_contextlib|_mode_utils|_ordered_set|_python_dispatch|_pytree|checkpoint)\..*
    | torch\.(_compile|_dynamo\.(eval_frame|external_utils)|utils\._sympy)\..*
    | torch\.(compiler|jit\._trace)\.is_\w+ | torch\.cuda\.device | torch\.torch_version\..*
    """,
    re.VERBOSE,
)


@functools.cache
def is_library(module_name: str) -> bool:
    """Whether a module's code is settled by the versions of Python and torch."""
    package = module_name.partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    path = getattr(sys.modules.get(package), "__file__", None)  # A user's file may shadow the name.
    return path is None or path.startswith(sysconfig.get_path("stdlib"))


def module_of(function: types.FunctionType) -> str:
    """Find a function's module by its globals, since `functools.wraps` copies `__module__`."""
    return str(function.__globals__.get("__name__"))


def is_library_function(function: types.FunctionType) -> bool:
    return is_library(module_of(function))


def is_self_contained(qualified_name: str) -> bool:
    return is_library(qualified_name) and _SELF_CONTAINED.fullmatch(qualified_name) is not None


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is not assigned yet.
            values[name] = cell.cell_contents
    return values


def has_user_code(root: object) -> bool:
    """Whether `root` is a user's callable, or a library's wrapper around one.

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
            if not is_library(obj.__globals__.get("__name__") or ""):
                return True
            for cell in obj.__closure__ or ():
                try:  # noqa: SIM105
                    queue.append(cell.cell_contents)
                except ValueError:  # The cell is not assigned yet.
                    pass
        elif kind in (list, tuple):
            queue += obj
        elif kind is functools.partial:
            queue += (obj.func, *obj.args, *obj.keywords.values())
        elif kind in (types.MethodType, staticmethod, classmethod):
            # A method that `exec` made, with no module, belongs to whoever owns its class.
            has_module = "__name__" in getattr(obj.__func__, "__globals__", ("__name__",))
            queue.append(getattr(obj, "__self__", None))
            queue += [obj.__func__] if has_module or kind is not types.MethodType else []
        elif kind is types.BuiltinFunctionType:
            if not is_library(obj.__module__ or "builtins"):
                return True
            # `MyFunction.apply` is bound to the user's class, and a pybind11 function to a record.
            if not type(obj.__self__).__name__.startswith("pybind11_detail_function_record"):
                queue.append(obj.__self__)
        elif kind is functools._lru_cache_wrapper:
            queue.append(obj.__wrapped__)
        elif not is_library(str((obj if issubclass(kind, type) else kind).__module__)):
            return True
        elif issubclass(kind, type):
            is_a_record = issubclass(obj, tuple)  # `namedtuple` generates its methods.
            queue += () if is_exported(obj) or is_a_record else vars(obj).values()
        elif hasattr(kind, "__dataclass_fields__"):
            queue += getattr(obj, "__dict__", {}).values()
    return False


def is_exported(cls: type) -> bool:
    """Whether its module exports it. A class that was made at run time may hold anybody's code."""
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return is_native(cls) or module.get(cls.__name__) is cls


def is_library_class(cls: type) -> bool:
    """Whether the class counts by its name, since its code cannot or need not be read."""
    return is_native(cls) or (is_library(str(cls.__module__)) and is_exported(cls))


def is_mutable(cls: type) -> bool:
    immutable, on_the_heap = 1 << 8, 1 << 9
    return cls.__flags__ & (immutable | on_the_heap) == on_the_heap


def is_native(cls: type) -> bool:
    """Whether the class is written in C, where its instances may keep state of their own."""
    return not is_mutable(cls) or type(vars(cls).get("__new__")) is types.BuiltinFunctionType
