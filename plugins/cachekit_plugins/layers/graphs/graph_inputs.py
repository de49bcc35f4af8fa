"""A graph and its key in words, for `ls` and `explain`. Nothing here decides a hit."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cachekit import digest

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
_WRAPPERS = ("inner", "wrapper", "wrapped", "decorate_context", "_call_impl", "_wrapped_call_impl")
_LONGEST_VALUE = 200


def name_of(details: Any) -> str:
    import torch

    codes = getattr(torch._guards.TracingContext.try_get(), "traced_code", None) or ()
    # The compiled function itself; or, if that is a decorator's wrapper, the model that it calls.
    named = [code for code in codes[:1] if code.co_name not in _WRAPPERS]
    # The outermost comes last.
    named += [code for code in reversed(codes) if code.co_name == "forward"]
    named += [code for code in codes if code.co_name not in _WRAPPERS]
    code = named[0] if named else None
    name = (
        getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2] if code else "graph"
    )
    return f"{name} (backward)" if details.fx_kwargs.get("is_backward") else name


def family_of(graph_module: Any) -> str:
    """The same for graphs with the same operators, whatever their inputs and settings."""
    nodes = graph_module.graph.nodes if graph_module is not None else ()
    targets = (node.target for node in nodes if node.op.startswith("call_"))
    return digest(*(getattr(target, "__name__", None) or str(target) for target in targets))[:16]


def describe(details: Any) -> dict[str, str]:
    inputs: dict[str, str] = {}
    for name, value in vars(details).items():
        if name in _LEFT_OUT:
            continue
        if name == "gm":
            inputs["graph code"] = digest(value.code if value is not None else "")[:12]
            inputs["graph operators"] = _count_operators(value)
        elif name == "example_inputs":
            inputs.update(_describe_inputs(value), **{"graph inputs": str(len(value))})
        elif isinstance(value, dict):
            section = _SECTIONS.get(name, name)
            inputs.update({f"{section} {field}": _text(v) for field, v in value.items()})
        else:
            inputs[name] = _text(value)
    return inputs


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


def _count_operators(graph_module: Any) -> str:
    nodes = graph_module.graph.nodes if graph_module is not None else ()
    return str(sum(node.op.startswith("call_") for node in nodes))


def _describe_inputs(values: Sequence[Any]) -> Iterator[tuple[str, str]]:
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
