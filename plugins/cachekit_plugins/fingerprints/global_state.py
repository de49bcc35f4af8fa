"""Process-wide and thread-local state that tracing and lowering read."""

import functools
import re
import sys
import warnings
from typing import Any

from cachekit import digest
from cachekit_plugins.fingerprints.toolchain import set_variables

# Getters in `torch._C` with these words decide which operator an attention, a convolution or a
# matrix product becomes, and in which layout and precision.
_BACKEND_GETTER = re.compile(
    r"_get_\w*(sdp|dnn|cublas|miopen|rocm|nnpack|qengine|precision_red)\w*"
)
# These take an argument, or raise once the old and new settings of the precision are mixed.
_NOT_ASKED = re.compile(r"\w+_(allow_tf32|space_size)")
_PRECISIONS = tuple(
    (backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")
)
_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "PYTORCH_REORDER_COLLECTIVES_LIMIT",
    "PYTORCH_SINK_WAITS_LIMIT",
    "PYTORCH_SUM_INNER_TREE",
    "TORCH_DISABLE_NATIVE_JIT",
    "TORCH_LINEAR_FLATTEN_3D",
)


def facts(*, before_autograd: bool, with_einsum: bool) -> dict[str, str]:
    import torch

    found: dict[str, Any] = {
        "default_dtype": torch.get_default_dtype(),
        # Flush-to-zero changes folded constants. It has no getter, but shows in Python's own
        # floats.
        "flush_denormal": sys.float_info.min / 2 == 0,
        **precision_facts(),
        **set_variables(_VARIABLES),
    }
    for getter in _backend_getters():
        found[getter.removeprefix("_get_")] = getattr(torch._C, getter)()
    if before_autograd and with_einsum:
        found["opt_einsum"] = _einsum_strategy()
    # These modes decide which ATen operators AOTAutograd records, so Inductor's key does not need
    # them.
    if before_autograd:
        found["default_device"] = torch.get_default_device()
        found["grad_enabled"] = torch.is_grad_enabled()
        found["inference_mode"] = torch.is_inference_mode_enabled()
        found["autocast"] = ", ".join(
            f"{device} {torch.get_autocast_dtype(device)} {torch.is_autocast_enabled(device)}"
            for device in torch._C._autocast_supported_devices()
        )
    return {name: str(value) for name, value in found.items()}


def _einsum_strategy() -> str:
    einsum = sys.modules["torch"].backends.opt_einsum
    return str(einsum.is_available() and einsum.enabled and einsum.strategy)


@functools.cache
def _backend_getters() -> list[str]:
    names = filter(_BACKEND_GETTER.fullmatch, dir(sys.modules["torch"]._C))
    return [name for name in names if not _NOT_ASKED.fullmatch(name)]


def precision_facts() -> dict[str, str]:
    import torch

    # `get_float32_matmul_precision` would raise once the old and new settings are mixed.
    getter = torch._C._get_fp32_precision_getter
    return {f"fp32_precision {backend}.{op}": getter(backend, op) for backend, op in _PRECISIONS}


def error_filters() -> str:
    """The filters that decide which warnings are errors. Most processes have none."""
    filters = [it for it in warnings.filters if it[0] in ("error", "ignore")]
    while filters and filters[-1][0] != "error":
        filters.pop()
    return digest(str(filters))[:12] if filters else ""


def read_by(function: str) -> list[str]:
    """The settings that a library's function depends on, and that a key does not always hold.

    Most are those under which it raises where it would have warned.
    """
    package = function.partition(".")[0].lstrip("_")
    if package == "torch" and "einsum" in function:
        return [_einsum_strategy()]
    found = [error_filters()] if package in ("warnings", "numpy") else []
    if package == "numpy":
        found += [kind for kind, how in sys.modules["numpy"].geterr().items() if how == "raise"]
    return list(filter(None, found))
