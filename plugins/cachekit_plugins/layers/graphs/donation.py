"""A backward may overwrite the saved tensors that were donated to it. No key says which those are.

torch donates none if the first `backward` keeps the graph, and decides that only then. So a stored
backward that overwrites some gets copies of them in a process whose first backward keeps the graph.
"""

from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Seams

_loading: ContextVar[Any] = ContextVar("cachekit_runtime_metadata", default=None)


def donated_inputs() -> list[int]:
    """The inputs that the backward which is now compiled, or loaded, may overwrite."""
    from torch._inductor.utils import get_donated_idxs

    metadata = _loading.get()
    return list((metadata.bw_donated_idxs if metadata else get_donated_idxs()) or ())


def _decide_at_first_call(graph: Any, metadata: Any) -> None:
    import torch

    run, donated = graph.current_callable, metadata.bw_donated_idxs

    def on_copies(inputs: list[Any]) -> Any:
        for place in donated:
            inputs[place] = torch._prims_common.clone_preserve_strides(inputs[place])
        return run(inputs)

    def first_call(inputs: list[Any]) -> Any:
        chosen: Callable[[list[Any]], Any] = on_copies
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            chosen, metadata.bw_donated_idxs = run, donated
        graph.current_callable = chosen
        return chosen(inputs)

    graph.current_callable, metadata.bw_donated_idxs = first_call, []


def attach_autograd(cache: Cache, results: ModuleType, seams: Seams) -> None:
    def wrap_post_compile(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        reset = _loading.set(self.runtime_metadata)
        try:
            return original(self, *args, **kwargs)
        finally:
            _loading.reset(reset)

    seams.wrap(results.GenericAOTAutogradResult, "wrap_post_compile", wrap_post_compile)


def attach_graphs(cache: Cache, output_code: ModuleType, seams: Seams) -> None:
    def post_compile(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        metadata = _loading.get()
        if metadata and metadata.bw_donated_idxs and self.fx_kwargs.get("is_backward"):
            _decide_at_first_call(self, metadata)
        return result

    seams.wrap(output_code.CompiledFxGraph, "post_compile", post_compile)
