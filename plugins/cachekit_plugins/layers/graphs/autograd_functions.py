"""Lets AOTAutograd cache a graph that applies a custom `autograd.Function`.

Dynamo has traced its forward and its backward into subgraphs, which are in torch's key. torch does
not check what those call, and so leaves such graphs out by default. Our facts cover every subgraph.
"""

from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams


def _attach(cache: Cache, autograd_cache: ModuleType, seams: Seams) -> None:
    import torch
    from torch._functorch.autograd_function import AutogradFunctionApply

    def check_node_safe(original: Any, node: Any) -> None:
        if node.target is not torch.autograd.function.FunctionCtx:
            original(node)

    seams.wrap(autograd_cache, "check_node_safe", check_node_safe)
    seams.wrap(AutogradFunctionApply, "cacheable", lambda original, self: True)


LAYER = Layer(
    "autograd_functions",
    {"torch._functorch._aot_autograd.autograd_cache": _attach},
    needs=("graph_keys",),
)
