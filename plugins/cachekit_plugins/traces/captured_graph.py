"""The graph of a trace. The trace names its AOTAutograd entry, and vouches for that entry's key."""

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from cachekit import Cache, Seams
from cachekit_plugins.common.graph_activity import GraphActivity
from cachekit_plugins.fingerprints import custom_ops, distributed, extensions, untraced_calls
from cachekit_plugins.fingerprints.graph_facts import (
    GraphSubject,
    has_einsum,
    nodes_of,
    values_of,
    working_devices,
)
from cachekit_plugins.layers.graphs import graph_keys
from cachekit_plugins.traces import configs, ddp_split
from cachekit_plugins.traces.deferred_imports import Deferral
from cachekit_plugins.traces.objects import current_gpu, is_the_current_gpu
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace

_PLAIN_INPUTS = (torch.Tensor, torch.nn.Parameter, torch.SymInt, torch.SymFloat, int, float, bool)


@dataclasses.dataclass
class Outline:
    """All of a graph that decides which settings and facts its key would hold."""

    devices: list[str]  # The current GPU has no index here.
    custom_ops: list[str]
    attends: bool = False
    is_distributed: bool = False  # It has a collective, a mesh or a DTensor.
    has_einsum: bool = False

    @property
    def has_a_gpu(self) -> bool:
        return any(device not in ("cpu", "meta") for device in self.devices)


@dataclasses.dataclass
class CapturedGraph:
    """A graph that Dynamo has handed to its backend."""

    outline: Outline
    kernels: list[Any]
    text: str
    held: tuple[Any, ...]  # These are the sources of the tensors that it holds.
    inputs: tuple[Any, ...]  # These are the sources of its inputs, with None for all but tensors.
    bypasses_subclasses: bool
    untraced_calls: list[Any]
    subclasses: list[type]
    split: ddp_split.Split | None = None
    torch_keys: list[str] = dataclasses.field(default_factory=list)  # There is one for each part.
    # An entry is added once torch has loaded or saved it.
    entries: dict[str, list[Any]] = dataclasses.field(default_factory=dict)

    @property
    def has_its_keys(self) -> bool:
        return len(self.torch_keys) == (len(self.split.parts) if self.split else 1)

    @property
    def is_stored(self) -> bool:
        keys = self.torch_keys
        return all(len(self.entries.get(key, ())) >= keys.count(key) for key in keys)


def inspect_graph(output: Any, graph_module: Any, inputs: Any) -> CapturedGraph:
    """Refuses a graph that means more than the traced code says."""
    if output.shape_env.specializations:
        raise UncacheableTrace(
            SkipReason.SPECIAL_MODE, "Dynamo compiles it again for some of its sizes"
        )
    if graph_module.meta.get("cudagraph_annotation"):
        raise UncacheableTrace(SkipReason.CUDA_GRAPHS, "it overrides the use of CUDA graphs")
    held = _held_tensors(output, graph_module)
    for value in (*held.values(), *inputs):
        _require_known_input(value)
    nodes = list(nodes_of(graph_module))
    for node in nodes:
        if not (node.op == "get_attr" and node.graph is graph_module.graph and node.target in held):
            _require_no_constant(node)
    values = values_of(inputs, nodes)
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    outline = Outline(
        sorted("cuda" if is_the_current_gpu(it) else str(it) for it in working_devices(tensors)),
        sorted(custom_ops.used_by(nodes)),
        has_einsum=has_einsum(nodes),
        attends=any(
            "attention" in str(node.target) for node in nodes if node.op == "call_function"
        ),
        is_distributed=bool(distributed.facts(nodes, values)),
    )
    # Reading `graph_module.code` would generate it, and that changes torch's key.
    text = "\n".join(node.format_node() or "" for node in nodes)
    given = zip(output.graphargs, inputs, strict=True)
    return CapturedGraph(
        outline,
        extensions.triton_kernels(nodes),
        text,
        held=tuple(output.param_name_to_source[name] for name in held),
        inputs=tuple(arg.source if torch.is_tensor(value) else None for arg, value in given),
        bypasses_subclasses=bool(getattr(output, "torch_function_subclass_inlined", False)),
        untraced_calls=untraced_calls.of(nodes),
        subclasses=extensions.subclasses(extensions.with_inner_values(values)),
    )


def _held_tensors(output: Any, graph_module: Any) -> dict[str, Any]:
    """Tensors with a fixed address, in the order in which AOTAutograd makes inputs of them."""
    held = dict(graph_module.named_parameters(remove_duplicate=False))
    held |= dict(graph_module.named_buffers(remove_duplicate=False))
    for name in held:
        source = output.param_name_to_source.get(name)
        if source is None or torch._dynamo.source.is_constant_source(source):
            raise UncacheableTrace(SkipReason.SPECIAL_INPUT, f"its graph holds the constant {name}")
    return held


def _require_known_input(value: Any) -> None:
    if isinstance(value, torch.Tensor):
        is_wrapper = torch.utils._python_dispatch.is_traceable_wrapper_subclass(value)
        is_plain = type(value) in _PLAIN_INPUTS or is_wrapper
        is_known = is_plain and value.layout is torch.strided and not value.is_nested
    else:
        is_known = type(value) in _PLAIN_INPUTS or distributed.is_group_or_mesh(value)
    if not is_known:
        raise UncacheableTrace(
            SkipReason.SPECIAL_INPUT, f"its graph takes a {type(value).__qualname__}"
        )


def _require_no_constant(node: Any) -> None:
    if node.op in ("get_attr", "call_module"):
        held = torch.fx.graph_module._get_attr(node.graph.owning_module, node.target)
        if node.op == "call_module" or not isinstance(held, torch.fx.GraphModule):
            raise UncacheableTrace(
                SkipReason.SPECIAL_INPUT, f"its graph holds the constant {node.target}"
            )


def _settle_attention_backend_order(device: str) -> None:
    """On an H100 or newer, torch's first choice of a backend also rewrites their order."""
    with torch._subclasses.FakeTensorMode(), contextlib.suppress(RuntimeError):
        query = torch.empty(1, 1, 8, 8, device=device)
        torch.nn.functional.scaled_dot_product_attention(query, query, query)


@contextlib.contextmanager
def _without_triton(cache: Cache, outline: Outline) -> Iterator[None]:
    """torch hashes all of Triton for each key, and a graph for the CPU has no use for that."""
    from torch._inductor import codecache, config

    seams = Seams()
    if set(outline.devices) == {"cpu"} and config.cpu_backend == "cpp":
        seams.set(codecache.CacheBase, "get_system", staticmethod(dict))
        seams.set(cache.state(GraphActivity), "leaves_triton_out", True)
    try:
        yield
    finally:
        seams.undo()


def conditions(
    cache: Cache, outline: Outline, real_inputs: list[Any], calls: list[Any], subclasses: list[type]
) -> tuple[GraphSubject, dict[str, str], dict[str, str]]:
    """A stand-in, and the plugins' facts and torch's own, as they would go into its key.

    The stand-in is a graph with the same devices, custom operators and untraced calls. So
    whatever a version of torch or a plugin adds to a graph's key is in here too. `real_inputs` are
    given where a fact depends on them, as on the class of one, or on which of them overlap.
    """
    from torch._inductor import codecache

    for device in outline.devices if outline.attends else ():
        if device.startswith("cuda"):
            _settle_attention_backend_order(device)
    stand_in = torch.fx.Graph()
    for name in outline.custom_ops:
        stand_in.call_function(torch.fx.graph_module._get_attr(torch.ops, name))
    if outline.has_einsum:
        stand_in.call_function(torch.einsum)
    stand_in.output(())
    module = torch.fx.GraphModule(torch.nn.Module(), stand_in)
    inputs = [torch.empty(0, device=device) for device in outline.devices]
    # Anything of `torch.distributed` among the inputs brings in the rank and the sharding rules.
    placed = [torch.distributed.get_rank] if outline.is_distributed else []
    module.meta |= {untraced_calls.GIVEN: calls, extensions.GIVEN_SUBCLASSES: subclasses}
    subject = GraphSubject(module, [*real_inputs, *inputs, *placed])
    plain = torch.fx.GraphModule(torch.nn.Module(), copy.deepcopy(stand_in))
    any_gpu = graph_keys.leaving_out(current_gpu() if outline.has_a_gpu else None)
    with cache.state(Deferral).answering_imports(), _without_triton(cache, outline), any_gpu:
        details = codecache.FxGraphHashDetails(plain, inputs, {}, [])
    facts = cache.facts("aot", subject)
    details.example_inputs = outline.devices  # torch would import its lowerings to hash a tensor.
    # A device without a pass is listed only once the code generators have been imported.
    passes = zip(codecache.custom_backend_passes, details.custom_backend_passes, strict=True)
    details.custom_backend_passes = sorted((name, it) for name, it in passes if it is not None)
    inductor = codecache.FxGraphCachePickler(plain).get_hash(details)
    return subject, facts, {**configs.of_lowering(), "one of Inductor's settings": inductor}
