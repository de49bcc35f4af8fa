"""What shapes a compiled graph but is missing from torch's key on some supported version."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cachekit_plugins.fingerprints import (
    aliasing,
    ambient,
    distributed,
    extensions,
    gpu,
    host,
    inputs,
    overrides,
    patches,
    toolchain,
)


class GraphSubject(NamedTuple):
    """The `subject` of `cachekit_fingerprint` for the kinds "aot" and "fx"."""

    graph_module: Any
    example_inputs: Sequence[Any]


def graph_facts(kind: str, subject: GraphSubject) -> dict[str, str]:
    import torch
    from torch._inductor import config

    nodes = list(nodes_of(subject.graph_module))
    values = extensions.with_inner_values(values_of(subject.example_inputs, nodes))
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    devices = {device.type for device in working_devices(tensors)}
    is_aot = kind == "aot"
    placed = distributed.facts(nodes, values)
    facts = {
        **toolchain.torch_facts(),
        **ambient.facts(before_autograd=is_aot),
        **extensions.facts(nodes, tensors, before_autograd=is_aot),
        **overrides.facts(before_autograd=is_aot, sharded=distributed.PLACEMENT in placed),
        **patches.facts(before_autograd=is_aot),
        **inputs.facts(subject.example_inputs, nodes, values),
        **placed,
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


def working_devices(tensors: Sequence[Any]) -> set[Any]:
    """Beside a GPU, a 0-d CPU tensor is mostly a kernel's argument.

    If the graph does get C++ for it, the entry is stamped with its CPU.
    """
    has_gpu = any(tensor.device.type not in ("cpu", "meta") for tensor in tensors)
    return {
        tensor.device for tensor in tensors if not (has_gpu and tensor.is_cpu and tensor.dim() == 0)
    }


def _gpu_facts() -> dict[str, str]:
    """The entry carries built Triton kernels, so it depends on all that they do."""
    from torch.utils._triton import has_triton, triton_hash_with_backend

    facts = gpu.model_facts()
    if "triton" in sys.modules and has_triton():
        facts.update(toolchain.triton_facts())
        facts.update(toolchain.libdevice_facts())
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
