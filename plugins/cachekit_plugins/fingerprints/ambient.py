"""Process-wide and thread-local state that tracing and lowering read."""

import importlib
import sys
from typing import Any

from cachekit import digest
from cachekit_plugins.common.switches import live_settings
from cachekit_plugins.fingerprints.toolchain import set_variables

# Getters in `torch._C`. They decide which operator an attention, a convolution or a matrix product
# becomes, and in which layout and precision. One that a version lacks has nothing to decide there.
_BACKEND_GETTERS = (
    "_get_flash_sdp_enabled",
    "_get_fa3_sdp_enabled",
    "_get_mem_efficient_sdp_enabled",
    "_get_math_sdp_enabled",
    "_get_cudnn_sdp_enabled",
    "_get_overrideable_sdp_enabled",
    "_get_sdp_priority_order",
    "_get_math_sdp_allow_fp16_bf16_reduction",
    "_get_mkldnn_enabled",
    "_get_mkldnn_deterministic",
    "_get_nnpack_enabled",
    "_get_cudnn_enabled",
    "_get_cudnn_benchmark",
    "_get_cudnn_deterministic",
    "_get_cublas_allow_fp16_accumulation",
    "_get_qengine",
)
_PRECISIONS = tuple(
    (backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")
)
# Dynamo's settings that the stages after it read too.
_DYNAMO_CONFIG = (
    "capture_dynamic_output_shape_ops",
    "capture_scalar_outputs",
    "optimize_ddp",
    "skip_fsdp_hooks",
    "specialize_float",
    "use_graph_deduplication",
)
_CONFIG_MODULES = ("torch.fx.experimental._config", "torch._inductor.config_comms")
_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "PYTORCH_REORDER_COLLECTIVES_LIMIT",
    "PYTORCH_SINK_WAITS_LIMIT",
    "TORCH_LINEAR_FLATTEN_3D",
)


def facts(*, before_autograd: bool) -> dict[str, str]:
    import torch

    found: dict[str, Any] = {
        "default_dtype": torch.get_default_dtype(),
        **precision_facts(),
        **set_variables(_VARIABLES),
    }
    for getter in _BACKEND_GETTERS:
        if hasattr(torch._C, getter):
            found[getter.removeprefix("_get_")] = getattr(torch._C, getter)()
    dynamo = sys.modules["torch._dynamo.config"]
    for name in live_settings(dynamo).keys() & _DYNAMO_CONFIG:
        found[f"dynamo.{name}"] = getattr(dynamo, name)
    for name in _CONFIG_MODULES:
        config = importlib.import_module(name)
        found[name] = digest(
            *(f"{n}={getattr(config, n)!r}" for n in sorted(live_settings(config)))
        )
    if before_autograd:  # These are spent once the graph has been traced into ATen operators.
        einsum = torch.backends.opt_einsum
        found["opt_einsum"] = einsum.is_available() and einsum.enabled and einsum.strategy
        found["default_device"] = torch.get_default_device()
        found["grad_enabled"] = torch.is_grad_enabled()
        found["inference_mode"] = torch.is_inference_mode_enabled()
        found["autocast"] = ", ".join(
            f"{device} {torch.get_autocast_dtype(device)} {torch.is_autocast_enabled(device)}"
            for device in torch._C._autocast_supported_devices()
        )
    return {name: str(value) for name, value in found.items()}


def precision_facts() -> dict[str, str]:
    import torch

    # `get_float32_matmul_precision` would raise once the old and new settings are mixed.
    getter = torch._C._get_fp32_precision_getter
    return {f"fp32_precision {backend}.{op}": getter(backend, op) for backend, op in _PRECISIONS}
