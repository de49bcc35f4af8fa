"""Which code belongs to Python and torch, and which of that depends only on its arguments."""

import functools
import re
import types

from cachekit.provisional import origins

is_library, has_user_code = origins.is_library, origins.has_user_code
is_mutable, is_native = origins.is_mutable, origins.is_native

# What the process groups answer is recorded as they are asked.
_GETTER = re.compile(
    r"torch(?!\.distributed)(\.\w+)*\._?((get|is|are|has|current)_\w+|\w+_(enabled|count)|version)"
)
# These read only their arguments, and state that is in every graph's key. A name that is missing
# here costs a hit, and never a result.
_SELF_CONTAINED = re.compile(
    r"""
    builtins\.(?!(open|input|eval|exec|compile|__import__|globals|breakpoint|id|hash)$).*
    | _?(abc|bisect|cmath|collections|contextlib|contextvars|copy|dataclasses|enum)\..*
    | _?(fractions|functools|heapq|itertools|json|math|numbers|operator|re|reprlib|string)\..*
    | _?(struct|textwrap|types|typing|typing_extensions|(py_)?warnings|sympy)\..*
    | namedtuple_\w+\.<lambda>
    | argparse\.(Namespace|_AttributeHolder) | _thread\._local | datetime\.timedelta
    | inspect\.(Signature|Parameter|BoundArguments|_empty|_ParameterKind|is[a-z]+)
    | logging\.(debug|info|warning|error|exception)
    | numpy\.(?!.*(random|load|fromfile|fromtxt|fromregex|memmap|(get|set_|seterr)[a-z_]*$)).*
    | triton\.((language|experimental|tools)\..*|runtime\.(jit|autotuner)\..*|cdiv|next_power_of_2)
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
    | torch\.utils\.(_contextlib|_mode_utils|_ordered_set|_python_dispatch|_pytree)\..*
    | torch\.utils\.checkpoint\.(?!DefaultDeviceType).*
    | torch\.(_compile|_dynamo\.(eval_frame|external_utils)|utils\._sympy)\..*
    | torch\.(compiler|jit\._trace)\.is_\w+ | torch\.cuda\.device | torch\.torch_version\..*
    """,
    re.VERBOSE,
)
# A hit would not make these changes to the process.
_SETTERS = (".set_detect_anomaly", ".set_multithreading_enabled")
_NUMBERS_THE_GRAPHS = "torch._functorch._aot_autograd.logging_utils."


def module_of(function: types.FunctionType) -> str:
    """Find a function's module by its globals, since `functools.wraps` copies `__module__`."""
    return str(function.__globals__.get("__name__"))


def is_library_function(function: types.FunctionType) -> bool:
    return is_library(module_of(function))


def is_self_contained(qualified_name: str) -> bool:
    if qualified_name.startswith(_NUMBERS_THE_GRAPHS) or qualified_name.endswith(_SETTERS):
        return False
    return is_library(qualified_name) and _SELF_CONTAINED.fullmatch(qualified_name) is not None


def is_library_class(cls: type) -> bool:
    """Whether the class counts by its name, since its code cannot or need not be read."""
    return is_native(cls) or (is_library(str(cls.__module__)) and origins.is_exported(cls))


def is_getter(function: object) -> bool:
    """Whether it is one of torch's questions about its state, which is safe to ask again."""
    is_a_function = type(function) in (types.FunctionType, types.BuiltinFunctionType)
    if not is_a_function and type(function) is not functools._lru_cache_wrapper:
        return False
    name = f"{function.__module__}.{function.__name__}"  # type: ignore[attr-defined]
    return bool(_GETTER.fullmatch(name)) and not (
        is_self_contained(name) or has_user_code(function)
    )
