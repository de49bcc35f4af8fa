"""Users' code that a graph or a setting names, and that torch's keys know only by that name."""

import sys
import types
from collections.abc import Iterator
from typing import Any

from cachekit import digest
from cachekit_plugins.common.switches import live_settings
from cachekit_plugins.fingerprints import custom_ops, distributed, instances, libraries
from cachekit_plugins.fingerprints.code import fingerprint, fingerprint_if_known

_PLAIN = (bool, int, float, str)
_NAME_OR_CALLABLE = ("_solver", "_estimator", "estimate_op_runtime")
_RUN_BEFORE_THE_FX_KEY = ("pre_grad_custom_pass", "custom_partitioner_fn")


def facts(nodes: list[Any], tensors: list[Any], *, before_autograd: bool) -> dict[str, str]:
    """After autograd, the graph shows what most rules did, and only those still to run count."""
    found = {}
    for name, ops in custom_ops.used_by(nodes).items():
        label = f"op {name}"
        found[label] = fingerprint(ops, label) if before_autograd else _lowered(label, ops, nodes)
    named = dict(_callable_settings(before_autograd))
    if kernels := triton_kernels(nodes):
        named["triton kernels"] = list(map(instances.launched_kernel, kernels))
    if before_autograd:
        named |= _subclasses(tensors) | _untraced_calls(nodes)
    return found | {name: fingerprint(value, name) for name, value in named.items()}


def triton_kernels(nodes: list[Any]) -> list[Any]:
    indexes = [node.kwargs["kernel_idx"] for node in nodes if "kernel_idx" in node.kwargs]
    wrap = sys.modules.get("torch._higher_order_ops.triton_kernel_wrap")
    return [wrap.kernel_side_table.get_kernel(index) for index in indexes] if wrap else []


def with_inner_values(values: list[Any]) -> list[Any]:
    """Adds what each wrapper subclass holds, at any depth."""
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    values = [*values]
    for value in values:
        if is_traceable_wrapper_subclass(value):
            values += [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    return values


def _lowered(label: str, ops: list[Any], nodes: list[Any]) -> str:
    import torch

    descriptions = [custom_ops.describe(op) for op in ops]
    results = [node.meta.get("val") for node in nodes if custom_ops.used_by([node])]
    layouts = [
        f"{tensor.dtype} {tensor.device} {tensor.shape} "
        f"{tensor.layout is torch.strided and tensor.stride()}"
        for tensor in torch.utils._pytree.tree_leaves(results)
        if isinstance(tensor, torch.Tensor)
    ]
    return digest(
        fingerprint([(rules.signature, rules.lowering) for rules in descriptions], label),
        fingerprint_if_known([rules.fake for rules in descriptions]),
        *layouts,
    )


def _subclasses(tensors: list[Any]) -> dict[str, Any]:
    found: dict[str, list[Any]] = {}
    for tensor in tensors:
        cls = type(tensor)
        if not libraries.is_library(cls.__module__):
            # torch pickles the metadata, which gives only the name of a function or class in it.
            metadata = tensor.__tensor_flatten__()[1] if hasattr(cls, "__tensor_flatten__") else ()
            found.setdefault(f"tensor subclass {cls.__qualname__}", []).append((cls, metadata))
    return found


def _untraced_calls(nodes: list[Any]) -> dict[str, Any]:
    """What Dynamo put into the graph as it is. torch checks the top level, but no subgraph."""
    import torch

    found = []
    for node in nodes:
        parts = [node.target]
        if node.op in ("get_attr", "call_module"):
            held = torch.fx.graph_module._get_attr(node.graph.owning_module, node.target)
            parts = [] if isinstance(held, torch.fx.GraphModule) else [held]
        torch.fx.node.map_aggregate((node.args, node.kwargs), parts.append)
        found += [part for part in parts if _is_unknown_to_torch(part)]
    versioned = [_version(call) or call for call in found]
    return {"untraced calls": versioned} if found else {}


def _is_unknown_to_torch(part: Any) -> bool:
    if type(part) in instances.ATOMS or custom_ops.is_operator(part):
        return False
    if type(part) is types.FunctionType and "<locals>" in part.__qualname__:
        # The key has its name. Those of `torch.nn.functional` are reachable under that name.
        module = sys.modules.get(part.__module__)
        if part.__closure__ and getattr(module, part.__name__, None) is not part:
            return True
    return libraries.has_user_code(part)


def _version(function: Any) -> str | None:
    """torch vouches for the two functions of einops that it leaves untraced."""
    einops = sys.modules.get("einops")
    is_vouched = einops and (function is einops.rearrange or function is einops.repeat)
    return f"{function.__name__} {einops.__version__}" if einops and is_vouched else None


def _callable_settings(before_autograd: bool) -> Iterator[tuple[str, object]]:
    """Passes, solvers and the like. One with a `uuid` has told torch its identity itself."""
    modules = ["torch._inductor.config", *(["torch._functorch.config"] if before_autograd else [])]
    for config in map(sys.modules.__getitem__, modules):
        for name, setting in live_settings(config).items():
            # Most of the thousand settings can hold no code, and need not be read.
            if isinstance(setting.default, _PLAIN) and not name.endswith(_NAME_OR_CALLABLE):
                continue
            if name in _RUN_BEFORE_THE_FX_KEY and not before_autograd:
                continue
            value = getattr(config, name)
            items = list(filter(callable, value if isinstance(value, list | tuple) else [value]))
            if code := [item for item in items if not hasattr(item, "uuid")]:
                yield f"config {name}", code
            elif items and distributed.is_initialized():
                # An entry of the first release does not say whether this pass read the rank.
                yield f"config {name}", "in a distributed job"
