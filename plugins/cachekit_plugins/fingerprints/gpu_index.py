"""Whether a graph, and the foreign code in its compile, are the same for each GPU of a machine."""

import dis
import itertools
import operator
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from cachekit_plugins.fingerprints import gpu, references

_TAKES_AN_INDEX = ("to", "cuda", "pin_memory")
_ACTS_ON_A_DEVICE = re.compile(r"device|stream|event", re.IGNORECASE)
_ASKS = re.compile(
    r"(get|set|current|exchange)_device|device_(index|idx|of)|^cuda$|stream|generator"
)
_READS_A_DEVICE = frozenset(("index", "str", "repr", "format", "hash", "getattr", "attrgetter"))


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
    is_named = any(type(value) is str and names_a_gpu(value) for value in arguments)
    return (
        None if is_named or any(map(_takes_an_index, nodes)) or not gpu.are_alike() else only.index
    )


def names_a_gpu(text: str) -> bool:
    return "cuda:" in text or "'cuda', index=" in text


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


def may_ask(codes: Sequence[types.CodeType]) -> bool:
    """Whether these functions together could tell one GPU from another.

    They may pass a tensor's device on, compare it with another's, and read its type.
    """
    nested = [each for code in codes for each in references.nested_code(code)]
    names = {name for code in nested for name in code.co_names}
    texts = {it for code in nested for it in _texts_in(code.co_consts)}
    words = {it for it in texts if it.isidentifier()} - {"cuda"}
    if any(map(_ASKS.search, names | words)) or any(map(names_a_gpu, texts)):
        return True
    if "device" not in names:  # A keyword of that name is then given a number or a text.
        return "device" in texts and "cuda" not in texts
    steps = [step for code in nested for step in dis.get_instructions(code)]
    is_made = any(
        (first.argval, second.argval) == ("torch", "device") or _loads_the_class(first)
        for first, second in itertools.pairwise(steps)
    )
    is_formatted = any(step.opname.startswith(("FORMAT", "CONVERT")) for step in steps)
    is_formatted |= any("%" in text for text in texts)
    return is_made or is_formatted or not names.isdisjoint(_READS_A_DEVICE)


def _loads_the_class(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_GLOBAL" and step.argval == "device"


def _texts_in(constants: Sequence[Any]) -> Iterator[str]:
    for constant in constants:
        if type(constant) is tuple:
            yield from _texts_in(constant)
        elif type(constant) is str:
            yield constant
