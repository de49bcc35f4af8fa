"""Lets AOTAutograd cache a graph that applies a custom `autograd.Function`.

Dynamo has traced its forward and its backward into subgraphs, which are in torch's key. torch does
not check what those call, and so leaves such graphs out by default. Our facts cover every subgraph.
"""

from typing import Any

from cachekit import Layer

LAYER = Layer("autograd_functions", needs=("graph_keys",))


@LAYER.wrap("torch._functorch._aot_autograd.autograd_cache:check_node_safe")
def _check_node_safe(original: Any, node: Any) -> None:
    """Accepts the context object of a custom `autograd.Function`."""
    import torch

    if node.target is not torch.autograd.function.FunctionCtx:
        original(node)


@LAYER.wrap("torch._functorch.autograd_function:AutogradFunctionApply.cacheable")
def _cacheable(original: Any, self: Any) -> bool:
    """Accepts the application of a custom `autograd.Function`."""
    return True
