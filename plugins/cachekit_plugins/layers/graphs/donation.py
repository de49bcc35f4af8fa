"""A backward may overwrite the saved tensors that were donated to it. No key says which those are.

torch donates none if the first `backward` keeps the graph, and decides that only then. So a stored
backward that overwrites some gets copies of them in a process whose first backward keeps the graph.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from cachekit import Patches
from cachekit_plugins.common.context import setting

PATCHES = Patches()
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


@PATCHES.wrap(
    "torch._functorch._aot_autograd.aot_autograd_result:GenericAOTAutogradResult.wrap_post_compile"
)
def _wrap_post_compile(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes which inputs a backward that is being loaded may overwrite."""
    with setting(_loading, self.runtime_metadata):
        return original(self, *args, **kwargs)


@PATCHES.wrap("torch._inductor.output_code:CompiledFxGraph.post_compile")
def _post_compile(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives a loaded backward copies of its inputs, if its first call keeps the graph."""
    result = original(self, *args, **kwargs)
    metadata = _loading.get()
    if metadata and metadata.bw_donated_idxs and self.fx_kwargs.get("is_backward"):
        _decide_at_first_call(self, metadata)
    return result
