"""Whether a graph is the same for each GPU of a machine."""

import operator
import re
import sys
from collections.abc import Sequence
from typing import Any

from cachekit_plugins.common import gpu_text
from cachekit_plugins.fingerprints import custom_ops, gpu, untraced_calls

_TAKES_AN_INDEX = ("to", "cuda", "pin_memory")
_ACTS_ON_A_DEVICE = re.compile(r"device|stream|event", re.IGNORECASE)


def only_gpu(nodes: Sequence[Any], values: Sequence[Any]) -> int | None:
    """The GPU of all its tensors, unless it names an index that would not move with them."""
    torch = sys.modules["torch"]
    held = (operator.attrgetter(it.target)(it.graph.owning_module) for it in nodes if _is_held(it))
    if not torch.cuda.is_initialized():
        return None
    arguments = [value for node in nodes for value in _arguments(node)]
    devices = {
        value if type(value) is torch.device else value.device
        for value in (*values, *held, *arguments)
        if isinstance(value, torch.Tensor | torch.device | torch.Generator)
    }
    gpus = {device for device in devices if device.index is not None and device.type != "cpu"}
    if len(gpus) != 1 or (only := gpus.pop()).type != "cuda" or torch.version.hip:
        return None
    is_named = any(type(value) is str and gpu_text.has_an_index(value) for value in arguments)
    return (
        None if is_named or any(map(_takes_an_index, nodes)) or not gpu.are_alike() else only.index
    )


def _is_held(node: Any) -> bool:
    return bool(node.op == "get_attr")


def _arguments(node: Any) -> list[Any]:
    leaves: list[Any] = []
    sys.modules["torch"].fx.node.map_aggregate((node.args, node.kwargs), leaves.append)
    return leaves


def _takes_an_index(node: Any) -> bool:
    """torch takes a plain number for a GPU wherever it takes a device."""
    if not node.op.startswith("call_"):
        return False
    has_a_device = any(type(it) is sys.modules["torch"].device for it in _arguments(node))
    if has_a_device and (custom_ops.used_by([node]) or untraced_calls.of([node])):
        return True  # Nothing shows which of that code's variables holds it.
    name, given = str(getattr(node.target, "__name__", node.target)), [node.kwargs.get("device")]
    if overloads := _schemas_of(node.target):
        for schema in overloads:
            by_name = dict(zip((it.name for it in schema.arguments), node.args, strict=False))
            wanted = (it.name for it in schema.arguments if "Device" in str(it.type))
            given += map({**by_name, **node.kwargs}.get, wanted)
    elif _ACTS_ON_A_DEVICE.search(name):
        return True
    elif name in _TAKES_AN_INDEX:
        given += node.args
    return any(map(_is_a_number, given))


def _schemas_of(target: Any) -> list[Any]:
    ops = sys.modules["torch"]._ops
    if isinstance(target, ops.OpOverloadPacket):
        return [getattr(target, overload)._schema for overload in target.overloads()]
    return [target._schema] if isinstance(target, ops.OpOverload) else []


def _is_a_number(argument: Any) -> bool:
    meta = getattr(argument, "meta", {})
    value = meta.get("example_value", meta.get("val", argument))
    return type(value) in (int, sys.modules["torch"].SymInt)
