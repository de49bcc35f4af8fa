"""A graph and its key in words, for `ls` and `explain`. Nothing here decides a hit."""

import contextlib
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cachekit import digest
from cachekit.provisional import KEY_PART
from cachekit_plugins.common import gpu_text

_SECTIONS = {
    "inductor_config": "config",
    "autograd_config": "autograd config",
    "fx_kwargs": "option",
    "system_info": "system",
}
# These are either covered by our own facts, or not a part of the key.
_LEFT_OUT = (
    *("cachekit_facts", "torch_version", "cache_key_tag", "default_dtype", "aot_config"),
    *("cpp_runtime_thread_count", "autocast_state", "disable_amp", "grad_enabled"),
)
_SHOWN_WHOLE = ("inductor_config", "autograd_config")
_LONGEST_VALUE = 200
_MOST_WORDS = 100


def family_of(graph_module: Any) -> str:
    """The same for graphs with the same operators, whatever their inputs and settings."""
    nodes = graph_module.graph.nodes if graph_module is not None else ()
    targets = (node.target for node in nodes if node.op.startswith("call_"))
    return digest(*(getattr(target, "__name__", None) or str(target) for target in targets))[:16]


def key_inputs(details: Any, gpu: int | None) -> dict[str, str]:
    inputs: dict[str, str] = {}
    for name, value in vars(details).items():
        if name not in _SHOWN_WHOLE and name != "cachekit_facts":
            inputs.update(_digests_of(details, name, value))
        if name in _LEFT_OUT:
            continue
        if name == "gm":
            code = value.code if value is not None else ""
            inputs["graph code"] = digest(gpu_text.without_index(code, gpu))[:12]
            inputs.update(_of_the_graph(value))
        elif name == "example_inputs":
            inputs.update(_of_the_inputs(value), **{"graph inputs": str(len(value))})
        elif isinstance(value, dict):
            section = _SECTIONS.get(name, name)
            inputs.update({f"{section} {field}": _text(v) for field, v in value.items()})
        else:
            inputs[name] = _text(value)
    return {name: gpu_text.without_index(text, gpu) for name, text in inputs.items()}


def failed_guard(guards: str, hints: Sequence[Any], evaluate: Callable[[str, Any], object]) -> str:
    """The first clause of `guards` that does not hold, with the sizes that it was given."""
    failed = guards
    for clause in guards.split(" and "):
        try:
            if not evaluate(clause, hints):
                failed = clause
                break
        except Exception:  # noqa: BLE001 - the "and" was inside brackets
            break
    sizes = ", ".join(f"t{number} = {hint}" for number, hint in enumerate(hints))
    readable = re.sub(r"L\['(\w+)'\]", r"\1", failed)
    return f"the guard {readable[:_LONGEST_VALUE]} fails for {sizes[:_LONGEST_VALUE]}"


def _of_the_graph(graph_module: Any) -> dict[str, str]:
    nodes = graph_module.graph.nodes if graph_module is not None else ()
    calls = [node for node in nodes if node.op.startswith("call_")]
    names = {str(getattr(node.target, "__name__", node.target)) for node in calls}
    arguments = (value for node in calls for value in (*node.args, *node.kwargs.values()))
    numbers = {repr(value) for value in arguments if type(value) in (int, float)}
    return {
        "graph operators": str(len(calls)),
        "operators": " ".join(sorted(names)[:_MOST_WORDS]),
        "constants": " ".join(sorted(numbers)[:_MOST_WORDS]),
    }


def _digests_of(details: Any, name: str, value: Any) -> Iterator[tuple[str, str]]:
    """Hash a part of the key as torch does, to name it where no value that we show differs."""
    import torch
    from torch._functorch._aot_autograd.autograd_cache import (
        AOTAutogradCacheDetails,
        AOTAutogradCachePickler,
    )
    from torch._inductor.codecache import FxGraphCachePickler

    is_aot = isinstance(details, AOTAutogradCacheDetails)
    parts = {name: value}
    if name == "example_inputs":
        parts = {}
        for item in value:
            kind = (
                "Tensor" if isinstance(item, torch._subclasses.FakeTensor) else type(item).__name__
            )
            parts.setdefault(f"inputs of the type {kind}", []).append(item)
    elif name == "gm":
        held = (
            node.target for node in (value.graph.nodes if value else ()) if node.op == "get_attr"
        )
        parts = {"constants and subgraphs": [operator.attrgetter(target)(value) for target in held]}
    pickler = (AOTAutogradCachePickler if is_aot else FxGraphCachePickler)(details.gm)
    for label, part in parts.items():
        with contextlib.suppress(Exception):  # torch has restored what it left out of the key.
            yield KEY_PART + label, digest(pickler.dumps(part))[:12]


def _of_the_inputs(values: Sequence[Any]) -> Iterator[tuple[str, str]]:
    import torch

    for number, value in enumerate(values):
        name = f"input {number}"
        if not isinstance(value, torch.Tensor) or value.is_nested or value.layout != torch.strided:
            yield name, type(value).__name__ if isinstance(value, torch.Tensor) else _text(value)
            continue
        yield f"{name} shape", str(list(value.shape))
        yield f"{name} dtype", str(value.dtype).removeprefix("torch.")
        yield f"{name} device", str(value.device)
        if value.requires_grad:
            yield f"{name} requires_grad", "True"
        # Comparing symbolic strides would add guards; and the usual ones only repeat the shape.
        is_static = all(isinstance(n, int) for n in (*value.shape, *value.stride()))
        if is_static and not value.is_contiguous():
            yield f"{name} strides", str(list(value.stride()))


def _text(value: object) -> str:
    text = re.sub(r" at 0x[0-9a-f]+", "", value if isinstance(value, str) else repr(value))
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[: _LONGEST_VALUE // 2]}... ({digest(text)[:8]})"
