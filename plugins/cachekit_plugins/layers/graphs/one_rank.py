"""Graphs that `compile_on_one_rank` has made fit for any GPU of a machine.

Their code asks for the current device when it runs, but torch's key still names the writer's.
"""

import operator
from typing import Any

from cachekit_plugins.fingerprints.graph_facts import GraphSubject, nodes_of, values_of


def _held(node: Any) -> Any:
    return operator.attrgetter(node.target)(node.graph.owning_module)


def is_portable(subject: GraphSubject, details: Any) -> bool:
    import torch

    if not getattr(details, "compile_on_one_rank", False) or not torch.accelerator.is_available():
        return False
    # CUDA graphs are recorded on the device that the entry names, and constants are loaded onto it.
    nodes = list(nodes_of(subject.graph_module))
    has_constants = any(
        map(torch.is_tensor, map(_held, (node for node in nodes if node.op == "get_attr")))
    )
    if details.fx_kwargs.get("cudagraphs") or has_constants:
        return False
    values = values_of(subject.example_inputs, nodes)
    indexes = {value.device.index for value in values if isinstance(value, torch.Tensor)}
    return indexes - {None} == {torch.accelerator.current_device_index()}
