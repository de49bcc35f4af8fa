"""What shapes a compiled graph but is missing from torch's key on some supported version."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cachekit_plugins.common import gpu_text
from cachekit_plugins.fingerprints import (
    aliasing,
    builds,
    custom_ops,
    distributed,
    extensions,
    global_state,
    gpu,
    gpu_index,
    host,
    inputs,
    inventory,
    node_metadata,
    toolchain,
    torch_settings,
    untraced_calls,
)


class GraphSubject(NamedTuple):
    """The `subject` of `cachekit_fingerprint` for the kinds "aot" and "fx"."""

    graph_module: Any
    example_inputs: Sequence[Any]


def _contents(subject: GraphSubject) -> tuple[list[Any], list[Any], list[Any]]:
    """Its nodes, their values, and the tensors among those."""
    import torch

    nodes = list(nodes_of(subject.graph_module))
    values = extensions.with_inner_values(values_of(subject.example_inputs, nodes))
    return nodes, values, [value for value in values if isinstance(value, torch.Tensor)]


def inventory_of(kind: str, subject: GraphSubject) -> inventory.Inventory:
    nodes, _, tensors = _contents(subject)
    return _inventory(kind, nodes, tensors)


def only_gpu(subject: GraphSubject) -> tuple[int | None, bool]:
    """The GPU that it could leave for any other, and whether it may also mean the current one."""
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    nodes, values, tensors = _contents(subject)
    if (index := gpu_index.only_gpu(nodes, values)) is None:
        return None, False
    wrappers = filter(is_traceable_wrapper_subclass, tensors)
    if any(gpu_text.has_an_index(repr(it.__tensor_flatten__()[1])) for it in wrappers):
        return None, False
    return index, bool(custom_ops.used_by(nodes)) or any(map(gpu.names_no_index, nodes))


def _inventory(kind: str, nodes: list[Any], tensors: list[Any]) -> inventory.Inventory:
    more = extensions.roots(nodes, tensors) if kind == "aot" else {}
    return inventory.of_compile(kind, custom_ops.used_by(nodes), more)


def graph_facts(kind: str, subject: GraphSubject) -> dict[str, str]:
    import torch
    from torch._inductor import config

    nodes, values, tensors = _contents(subject)
    devices = {device.type for device in working_devices(tensors)}
    gpu.require_known(devices)
    is_aot = kind == "aot"
    if is_aot:
        custom_ops.require_overrides_were_seen()
    foreign = _inventory(kind, nodes, tensors)
    # A rule that autograd runs is given tensors. All other foreign code may be given nodes.
    of_tensors = (inventory.OP, extensions.SUBCLASS, untraced_calls.ROOT)
    is_inspected = any(not name.startswith(of_tensors) for name in foreign.roots)
    facts = {
        **toolchain.torch_facts(),
        # A pass may ask for the modes that torch itself is done with after autograd.
        **global_state.facts(
            before_autograd=is_aot or is_inspected,
            with_einsum=subject.graph_module is None
            or foreign.has_unread_code()
            or has_einsum(nodes),
        ),
        **torch_settings.facts(kind),
        **foreign.facts(),
        **extensions.facts(nodes, tensors, before_autograd=is_aot),
        **inputs.facts(subject.example_inputs, nodes),
        **node_metadata.facts(nodes, is_inspected=is_inspected),
        **distributed.facts(nodes, values),
        **(aliasing.facts(subject.example_inputs) if is_aot else {}),
    }
    # A graph with no C++ in it is shared between hosts with different CPUs.
    if not devices or "cpu" in devices or config.cpp_wrapper:
        facts.update(host.platform_facts())
        facts.update(host.cpu_facts())
        if config.cpp.threads < 1 and not config.cpp.dynamic_threads:
            facts["threads"] = str(torch.get_num_threads())
    if devices - {"cpu", "meta"}:
        facts.update(_gpu_facts())
        facts.update(gpu.current_device_facts(subject.example_inputs, nodes))
    return facts


def has_einsum(nodes: Sequence[Any]) -> bool:
    return any("einsum" in str(node.target) for node in nodes if node.op == "call_function")


def working_devices(tensors: Sequence[Any]) -> set[Any]:
    """Beside a GPU, a 0-d CPU tensor is mostly a kernel's argument.

    If the graph does get C++ for it, its CPU becomes a condition of the entry.
    """
    has_gpu = any(tensor.device.type not in ("cpu", "meta") for tensor in tensors)
    return {
        tensor.device for tensor in tensors if not (has_gpu and tensor.is_cpu and tensor.dim() == 0)
    }


def _gpu_facts() -> dict[str, str]:
    """The entry carries built Triton kernels, so it depends on all that they do."""
    from torch.utils._triton import has_triton, triton_hash_with_backend

    facts = gpu.model_facts() | gpu.library_facts()
    if "triton" in sys.modules and has_triton():
        facts.update(toolchain.triton_facts())
        facts.update(toolchain.libdevice_facts())
        # A compile worker, or Triton's own folder, may keep its patches from being seen to run.
        facts.update({f"{name}, in full": it for name, it in builds.of_triton().facts.items()})
        # This covers the version of ptxas.
        facts["triton_backend"] = triton_hash_with_backend()[:40]
    return facts


def nodes_of(graph_module: Any) -> Iterator[Any]:
    import torch

    for module in graph_module.modules() if graph_module is not None else ():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def values_of(example_inputs: Sequence[Any], nodes: list[Any]) -> list[Any]:
    values = [*example_inputs]
    values += [node.meta.get(name) for node in nodes for name in ("val", "example_value")]
    for value in values:
        if isinstance(value, list | tuple):
            values.extend(value)
    return values
