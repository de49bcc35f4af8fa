"""Lets torch cache the graphs that it leaves out because its own key could not account for them.

Our facts cover every subgraph. A function that Dynamo has put into a graph untraced, and a
checkpoint's policy, are roots of the inventory, so what they run is a condition of the entry.
"""

import contextlib
import sys
from contextvars import ContextVar
from typing import Any

from cachekit import Layer
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints import untraced_calls
from cachekit_plugins.fingerprints.untraced_calls import POLICY

LAYER = Layer("uncached_graphs", needs=("graph_keys",))
_AUTOGRAD_CACHE = "torch._functorch._aot_autograd.autograd_cache"
# All that these do is given by their subgraphs and their arguments.
_SELF_CONTAINED = ("cond", "while_loop", "map_impl", "scan", "with_effects")
# These act while AOTAutograd traces, by their arguments alone, and leave nothing in its graph.
_SWITCHES = (
    *("torch.nn.attention._sdpa_kernel", "torch.nn.attention._backend_from_string"),
    "torch.autograd.grad_mode._enter_inference_mode",
    "torch.autograd.grad_mode._exit_inference_mode",
)
_is_hashing = ContextVar("cachekit_is_hashing", default=False)


@LAYER.wrap(f"{_AUTOGRAD_CACHE}:check_node_safe")
def _check_node_safe(original: Any, node: Any) -> None:
    """Accepts a function that is marked with `allow_in_graph`, and the switches of a context."""
    name = ".".join(str(getattr(node.target, it, "")) for it in ("__module__", "__name__"))
    is_known = name in _SWITCHES or untraced_calls.is_the_programs(node.target)
    if node.op != "call_function" or not is_known:
        original(node)


@LAYER.wrap(f"{_AUTOGRAD_CACHE}:autograd_cache_key")
def _autograd_cache_key(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes that a graph is pickled only to be hashed."""
    with setting(_is_hashing, True):
        return original(*args, **kwargs)


@LAYER.wrap("torch.fx.graph_module:_format_import_statement")
def _format_import_statement(original: Any, name: str, obj: Any, importer: Any) -> Any:
    """Lets a graph be hashed although such a function cannot be imported by its name."""
    try:
        return original(name, obj, importer)
    except Exception:
        if not (_is_hashing.get() and untraced_calls.is_the_programs(obj)):
            raise
        return f"# {name}"


@LAYER.wrap("torch._inductor.codecache:FxGraphCachePickler.dumps")
def _dumps(original: Any, self: Any, obj: Any) -> Any:
    """Hashes only that a subgraph has a checkpoint's policy, which may not be picklable."""
    graph = getattr(obj, "gm", obj) if _is_hashing.get() else None
    modules = graph.modules() if isinstance(graph, sys.modules["torch"].fx.GraphModule) else ()
    with contextlib.ExitStack() as stack:
        for meta in (getattr(module, "meta", None) or {} for module in modules):
            if POLICY in meta:
                stack.callback(meta.__setitem__, POLICY, meta[POLICY])
                meta[POLICY] = True
        return original(self, obj)


@LAYER.wrap(f"{_AUTOGRAD_CACHE}:_get_context_fn_cache_hash")
def _context_fn_hash(original: Any, context_fn: Any) -> Any:
    """Accepts selective checkpointing without a `cache_hash`."""
    given = original(context_fn)
    return "in cachekit's facts" if given is None else given


@LAYER.wrap(
    "torch._ops:HigherOrderOperator.cacheable",
    upstream="https://github.com/pytorch/pytorch/issues/194005",
)
def _cacheable(original: Any, self: Any) -> bool:
    """Accepts control flow, and operators with effects."""
    return self.name() in _SELF_CONTAINED or bool(original(self))
