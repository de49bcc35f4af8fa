"""What is noted on a graph's nodes. torch's keys have the nodes' code, and none of this."""

import re
from collections.abc import Sequence
from typing import Any

from cachekit import digest
from cachekit_plugins.fingerprints.code import fingerprint
from cachekit_plugins.fingerprints.places import label_of

ANNOTATIONS, ORIGINS = "node annotations", "node origins"

# These follow from the graph and its inputs, or name this process's objects and counters.
_DERIVED = re.compile(
    r"""
    val | example_value | tensor_meta | eager_input_vals | arg_kwarg_vals | fake_(result|mode)
    | grapharg | desc | unbacked_\w+ | symbol | concrete_value | specialization | tensor_dict
    | from_node | view_of | cpu_offload_reload_node | buf_meta | tracing_context | _dynamo_source
    | (grad_fn_)?seq_nr | \w*stack_traces? | creation_timestamp | \w*(region|graph|backend)_id
    | dynamo_\w+ | nested_region_config | _checkpoint_context_fn | local_map_kwargs
    """,
    re.VERBOSE,
)
# These say where in the program a node comes from. torch writes them only into comments and names.
_ORIGINS = re.compile(r"(fwd_)?(nn_module_stack|source_fn_stack)|torch_fn|original_aten")


def facts(nodes: Sequence[Any], *, is_inspected: bool) -> dict[str, str]:
    """A graph `is_inspected` if foreign code may look at its nodes."""
    names = {name for node in nodes for name in node.meta if not _DERIVED.fullmatch(str(name))}
    origins = {name for name in names if _ORIGINS.fullmatch(str(name))}
    found = {}
    if annotations := _noted(nodes, names - origins):
        found[ANNOTATIONS] = fingerprint(annotations, "an annotation")[:16]
    if is_inspected and (noted := _noted(nodes, origins)):
        found[ORIGINS] = digest(_text(noted))[:16]
    return found


def _noted(nodes: Sequence[Any], names: set[Any]) -> list[Any]:
    ordered = sorted(names, key=str)
    return [
        part
        for place, node in enumerate(nodes)
        for name in ordered
        if name in node.meta
        for part in (place, name, node.meta[name])
    ]


def _text(value: Any) -> str:
    # The keys of a module stack are addresses in some versions, and its values have the paths.
    items = value.values() if isinstance(value, dict) else value
    return (
        f"({' '.join(map(_text, items))})"
        if isinstance(value, dict | list | tuple)
        else label_of(value)
    )
