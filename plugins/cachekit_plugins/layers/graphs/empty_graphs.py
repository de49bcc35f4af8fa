"""Lets AOTAutograd cache a graph whose forward or backward only hands on its inputs.

Inductor neither compiles nor stores such a graph, so AOTAutograd has no FX key to name it by.
It gets a key that spells out the whole graph, and is made again from that.
"""

import json
from typing import Any

from cachekit import Layer

LAYER = Layer("empty_graphs", needs=("graphs",))
PREFIX = "empty graph "
_LITERALS = (type(None), bool, int, float)


class _EmptyGraph:
    """Stands where a loaded FX graph would."""

    def __init__(self, key: str) -> None:
        self._boxed_call = True  # torch's wrappers copy this only from an instance.
        self._outputs, is_tuple = json.loads(key.removeprefix(PREFIX))
        self._sequence = tuple if is_tuple else list

    def __call__(self, inputs: list[Any]) -> Any:
        return self._sequence(inputs[it[0]] if type(it) is list else it for it in self._outputs)


def _key_of(graph: Any) -> str | None:
    """Each output is a literal, or a list that holds the place of an input."""
    *inputs, last = graph.nodes
    outputs = last.args[0]
    if any(node.op != "placeholder" for node in inputs) or not isinstance(outputs, tuple | list):
        return None
    if not all(type(it) in _LITERALS or it in inputs for it in outputs):
        return None
    spelled = [it if type(it) in _LITERALS else [inputs.index(it)] for it in outputs]
    return PREFIX + json.dumps([spelled, isinstance(outputs, tuple)])


@LAYER.wrap("torch._inductor.compile_fx:_compile_fx_inner")
def _compile_fx_inner(original: Any, gm: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives a key to a graph that computes nothing."""
    compiled = original(gm, *args, **kwargs)
    if not hasattr(compiled, "post_compile") and (key := _key_of(gm.graph)):
        compiled._fx_graph_cache_key = key
    return compiled


@LAYER.wrap("torch._functorch._aot_autograd.aot_autograd_result:FxGraphCacheLoadable.load")
def _load(original: Any, self: Any, example_inputs: Any) -> Any:
    """Makes such a graph from its key."""
    key = self.fx_graph_cache_info[0]
    return _EmptyGraph(key) if key.startswith(PREFIX) else original(self, example_inputs)


@LAYER.wrap("torch._functorch._aot_autograd.aot_autograd_result:FxGraphCacheLoadable.post_compile")
def _post_compile(original: Any, self: Any, result: Any, fx_config: Any) -> Any:
    """Leaves it as it is, as Inductor does."""
    return result if type(result) is _EmptyGraph else original(self, result, fx_config)
