"""What a compile reads of a graph's inputs and constants, beyond what torch's key has of them."""

from collections.abc import Sequence
from typing import Any

from cachekit import digest
from cachekit_plugins.fingerprints import untraced_calls
from cachekit_plugins.fingerprints.instances import tensor_digest
from cachekit_plugins.fingerprints.unaccounted import Unaccounted

MISALIGNED = "misaligned inputs"
OFFSETS = "storage offsets"
_ALIGNMENT = 16  # Inductor tells Triton of each pointer that is a multiple of this.
# These address a tensor's storage, and not the tensor. torch's key has no storage offsets.
_BY_STORAGE = ("as_strided", "set_", "resize_", "_reinterpret_tensor")


def facts(inputs: Sequence[Any], nodes: Sequence[Any]) -> dict[str, str]:
    """Return the facts that apply to this graph. Most graphs have none."""
    import torch

    found = {}
    if places := [str(place) for place, value in enumerate(inputs) if is_misaligned(value)]:
        found[MISALIGNED] = " ".join(places)
    names = (str(getattr(node.target, "__name__", node.target)) for node in _calls(nodes))
    if any(name.startswith(_BY_STORAGE) for name in names) or untraced_calls.of(list(nodes)):
        offsets = [str(value.storage_offset()) for value in inputs if _is_strided(value)]
        if set(offsets) - {"0"}:
            found[OFFSETS] = " ".join(offsets)
    # Lowerings inline, repack and test frozen weights, while torch keys only the smallest ones.
    held = [
        torch.fx.graph_module._get_attr(node.graph.owning_module, node.target)
        for node in nodes
        if node.op == "get_attr"
    ]
    if any(map(_is_pinned, held)):
        raise Unaccounted("it holds a constant in pinned memory, which a stored one is not")
    if any(map(_is_borrowed, held)):
        raise Unaccounted("it holds a constant that shares its memory with an array")
    if frozen := [constant for constant in held if getattr(constant, "_is_frozen_param", False)]:
        found["frozen weights"] = digest(*map(tensor_digest, frozen))[:16]
    return found


def is_misaligned(value: Any) -> bool:
    """A symbolic offset has guards, and the code for a CPU assumes nothing."""
    offset = value.storage_offset() if _is_strided(value) and not value.is_cpu else 0
    return (
        isinstance(offset, int) and offset != 0 and offset * value.dtype.itemsize % _ALIGNMENT != 0
    )


def _is_pinned(constant: Any) -> bool:
    import torch

    with torch.utils._python_dispatch._disable_current_modes():
        return type(constant) is torch.Tensor and constant.is_cpu and constant.is_pinned()


def _is_borrowed(constant: Any) -> bool:
    """A stored copy would not follow a change of the array. Frozen weights do not change."""
    import torch

    if type(constant) is not torch.Tensor or getattr(constant, "_is_frozen_param", False):
        return False
    return _is_strided(constant) and not constant.untyped_storage().resizable()


def _calls(nodes: Sequence[Any]) -> list[Any]:
    return [node for node in nodes if node.op.startswith("call_")]


def _is_strided(value: Any) -> bool:
    import torch

    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
