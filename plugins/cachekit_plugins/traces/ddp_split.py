"""Graphs that DDP splits by its buckets, so that gradients travel while the backward runs.

torch caches no part at the AOTAutograd layer, because the trace goes on to call each with fake
tensors. A reader of the trace does not, so the parts are stored for it, and for nobody else.
"""

import dataclasses
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch

from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace

Compiled = Callable[..., Any]
PART_FACT = "split by DDP"


@dataclasses.dataclass
class Split:
    """The code that passes values from one part to the next."""

    code: str
    parts: list[tuple[str, bool]]  # Each has a name, and says whether its result is one value.

    @staticmethod
    def of(module: Any) -> "Split":
        """Describe the module that DDP has returned in the place of a compiled graph."""
        parts = []
        for node in module.graph.nodes:
            if node.op == "call_module":
                parts.append((node.target, getattr(module, node.target).unwrap_singleton_tuple))
            elif node.op not in ("placeholder", "output") and node.target is not operator.getitem:
                raise UncacheableTrace(
                    SkipReason.DISTRIBUTED, f"DDP leaves {node.target} between its parts"
                )
        return Split(module.code, parts)

    def join(self, compiled: Sequence[Compiled]) -> Compiled:
        parts = {
            name: _first_of(part) if is_single else part
            for (name, is_single), part in zip(self.parts, compiled, strict=True)
        }
        scope = {"torch": torch}
        exec(self.code, scope)
        return types.MethodType(scope["forward"], types.SimpleNamespace(**parts))


def _first_of(part: Compiled) -> Compiled:
    return lambda *arguments: part(*arguments)[0]


def bucket_inputs(compiler_fn: Any) -> dict[str, str]:
    """What decides where a graph is split, for the key of a trace."""
    splitter = getattr(compiler_fn, "__self__", None)
    if splitter is None:
        return {}
    return {"DDP's buckets": f"{splitter.first_bucket_cap} {splitter.bucket_bytes_cap}"}


def is_compiling_a_part() -> bool:
    return bool(getattr(torch._guards.TracingContext.try_get(), "fakify_first_call", False))


def check_cacheable(original: Callable[[Any], None], gm: Any) -> None:
    """Run torch's checks on a part, without the one for being a part."""
    context = torch._guards.TracingContext.get()
    context.fakify_first_call = False
    try:
        original(gm)
    finally:
        context.fakify_first_call = True
