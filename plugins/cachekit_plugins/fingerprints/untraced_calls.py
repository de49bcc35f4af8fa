"""What Dynamo has put into a graph as it is, and AOTAutograd will run."""

import sys
import types
from typing import Any

from cachekit_plugins.fingerprints import custom_ops, libraries
from cachekit_plugins.fingerprints.live_objects import ATOMS, closure_of

ROOT = "untraced calls"
POLICY = "_checkpoint_context_fn"  # Selective checkpointing puts this in a subgraph's `meta`.
# A trace's stand-in graph has the real graph's untraced calls under this name, in its `meta`.
GIVEN = "cachekit_untraced_calls"


def of(nodes: list[Any]) -> list[Any]:
    """torch checks the calls at the top level, but none in a subgraph."""
    import torch

    found: list[Any] = []
    for node in nodes:
        module = node.graph.owning_module
        parts = [node.target]
        if node.op in ("get_attr", "call_module"):
            held = torch.fx.graph_module._get_attr(module, node.target)
            parts = [] if isinstance(held, torch.fx.GraphModule) else [held]
        torch.fx.node.map_aggregate((node.args, node.kwargs), parts.append)
        found += filter(_is_unknown_to_torch, map(_without_trampoline, parts))
        if node.op == "output":
            meta = getattr(module, "meta", {})
            found += [meta[POLICY]] if POLICY in meta else []
            found += meta.get(GIVEN, ())
    return found


def roots(nodes: list[Any]) -> dict[str, Any]:
    versioned = [_version(call) or call for call in of(nodes)]
    return {ROOT: versioned} if versioned else {}


def is_the_programs(target: Any) -> bool:
    return libraries.has_user_code(_without_trampoline(target))


def _without_trampoline(part: Any) -> Any:
    """Dynamo calls an untraced `autograd.Function` through a new function each time."""
    is_a_trampoline = (
        type(part) is types.FunctionType
        and part.__name__ == "trampoline_autograd_apply"
        and libraries.is_library_function(part)
    )
    return closure_of(part)["fn_cls"] if is_a_trampoline else part


def _is_unknown_to_torch(part: Any) -> bool:
    if type(part) in ATOMS or custom_ops.is_operator(part):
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
