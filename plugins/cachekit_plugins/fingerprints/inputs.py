"""What a compile reads of a graph's inputs and constants, beyond what torch's key has of them."""

from collections.abc import Sequence
from typing import Any

from cachekit import digest
from cachekit_plugins.fingerprints.instances import tensor_digest

DYNAMIC_FLOATS = "dynamic floats"
# These address a tensor's storage, and not the tensor. torch's key has no storage offsets.
_BY_STORAGE = ("as_strided", "set_", "resize_", "_reinterpret_tensor")


def facts(inputs: Sequence[Any], nodes: Sequence[Any], values: Sequence[Any]) -> dict[str, str]:
    """Return the facts that apply to this graph. Most graphs have none."""
    import torch

    found = {}
    # An entry of the first release does not say whether its writer's value went into it.
    if any(isinstance(value, torch.SymFloat) and value.node._expr.free_symbols for value in values):
        found[DYNAMIC_FLOATS] = "checked"
    names = (str(getattr(node.target, "__name__", node.target)) for node in _calls(nodes))
    if any(name.startswith(_BY_STORAGE) for name in names):
        offsets = [str(value.storage_offset()) for value in inputs if _is_strided(value)]
        if set(offsets) - {"0"}:
            found["storage offsets"] = " ".join(offsets)
    # Lowerings inline, repack and test frozen weights, while torch keys only the smallest ones.
    held = (
        torch.fx.graph_module._get_attr(node.graph.owning_module, node.target)
        for node in nodes
        if node.op == "get_attr"
    )
    if frozen := [constant for constant in held if getattr(constant, "_is_frozen_param", False)]:
        found["frozen weights"] = digest(*map(tensor_digest, frozen))[:16]
    return found


def _calls(nodes: Sequence[Any]) -> list[Any]:
    return [node for node in nodes if node.op.startswith("call_")]


def _is_strided(value: Any) -> bool:
    import torch

    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
