"""The graph of a trace. The trace names its AOTAutograd entry, and vouches for that entry's key."""

import contextlib
import dataclasses
import types
from collections.abc import Callable
from typing import Any

import torch

from cachekit import Cache, Miss
from cachekit.provisional import describe
from cachekit_plugins.fingerprints import custom_ops, distributed, extensions
from cachekit_plugins.fingerprints.graph_facts import (
    GraphSubject,
    nodes_of,
    values_of,
    working_devices,
)
from cachekit_plugins.fingerprints.libraries import is_library, is_library_function
from cachekit_plugins.layers.graphs import graph_loading
from cachekit_plugins.traces import configs
from cachekit_plugins.traces.bypass import BypassReason, UncacheableTrace

_PLAIN_INPUTS = (torch.Tensor, torch.nn.Parameter, torch.SymInt, torch.SymFloat, int, float, bool)


@dataclasses.dataclass
class Outline:
    """All of a graph that decides which settings and facts its key would hold."""

    devices: list[str]
    custom_ops: list[str]
    attends: bool = False


@dataclasses.dataclass
class CapturedGraph:
    """A graph that Dynamo has handed to its backend."""

    outline: Outline
    kernels: list[Any]
    text: str
    torch_keys: list[str] = dataclasses.field(default_factory=list)
    entry: Any = None  # This is set once torch has loaded or saved the entry.

    @property
    def torch_key(self) -> str | None:
        return self.torch_keys[0] if len(self.torch_keys) == 1 else None


def inspect_graph(output: Any, graph_module: Any, inputs: Any) -> CapturedGraph:
    """Refuses a graph that means more than the traced code says."""
    if (
        getattr(output, "torch_function_subclass_inlined", False)
        or output.shape_env.specializations
    ):
        raise UncacheableTrace(
            BypassReason.SPECIAL_MODE, "Dynamo puts a wrapper of its own around the graph"
        )
    for value in inputs:
        is_tensor = isinstance(value, torch.Tensor)
        if type(value) not in _PLAIN_INPUTS or (is_tensor and value.layout is not torch.strided):
            raise UncacheableTrace(
                BypassReason.SPECIAL_INPUT, f"its graph takes a {type(value).__qualname__}"
            )
    for module in graph_module.modules():
        if "_checkpoint_context_fn" in getattr(module, "meta", ()):
            raise UncacheableTrace(
                BypassReason.FOREIGN_CALL, "a checkpoint's context_fn runs while it compiles"
            )
    nodes = list(nodes_of(graph_module))
    for node in nodes:
        _require_plain(node)
    tensors = [value for value in values_of(inputs, nodes) if isinstance(value, torch.Tensor)]
    outline = Outline(
        sorted(map(str, working_devices(tensors))),
        sorted(custom_ops.used_by(nodes)),
        attends=any(
            "attention" in str(node.target) for node in nodes if node.op == "call_function"
        ),
    )
    # Reading `graph_module.code` would generate it, and that changes torch's key.
    text = "\n".join(node.format_node() or "" for node in nodes)
    return CapturedGraph(outline, extensions.triton_kernels(nodes), text)


def _require_plain(node: Any) -> None:
    if node.op in ("get_attr", "call_module"):
        held = torch.fx.graph_module._get_attr(node.graph.owning_module, node.target)
        if node.op == "call_module" or not isinstance(held, torch.fx.GraphModule):
            raise UncacheableTrace(
                BypassReason.SPECIAL_INPUT, f"its graph holds the constant {node.target}"
            )
    parts = [node.target]
    torch.fx.node.map_aggregate((node.args, node.kwargs), parts.append)
    for part in filter(callable, parts):
        if custom_ops.is_operator(part):
            if str(part).startswith(distributed.COLLECTIVES):
                raise UncacheableTrace(
                    BypassReason.DISTRIBUTED, f"its graph calls the collective {part}"
                )
        elif not _is_librarys(part):
            name = getattr(part, "__qualname__", type(part).__qualname__)
            raise UncacheableTrace(
                BypassReason.FOREIGN_CALL, f"{name} is in its graph without being traced"
            )


def _is_librarys(function: Any) -> bool:
    if type(function) is types.FunctionType:
        inner = vars(function).get("__wrapped__")
        return is_library_function(function) and (inner is None or _is_librarys(inner))
    if type(function) is types.MethodType:
        return _is_librarys(function.__func__) and _is_librarys(function.__self__)
    owner = function if isinstance(function, type | types.BuiltinFunctionType) else type(function)
    return is_library(owner.__module__ or "builtins")


def current_gpu(outline: Outline) -> str:
    """`"cuda"` in the code means this one."""
    has_gpu = any(device not in ("cpu", "meta") for device in outline.devices)
    return str(torch.accelerator.current_device_index()) if has_gpu else ""


def _choose_attention_as_a_trace_would(device: str) -> None:
    """On an H100 or newer, torch's first choice of a backend also rewrites their order."""
    with torch._subclasses.FakeTensorMode(), contextlib.suppress(RuntimeError):
        query = torch.empty(1, 1, 8, 8, device=device)
        torch.nn.functional.scaled_dot_product_attention(query, query, query)


def conditions(cache: Cache, outline: Outline) -> tuple[dict[str, str], dict[str, str]]:
    """The plugins' facts and torch's own, as they would go into the key of such a graph.

    They are asked about a stand-in with the same devices and custom operators. So whatever a
    version of torch or a plugin adds to a graph's key is in here too.
    """
    from torch._inductor import codecache

    for device in outline.devices if outline.attends else ():
        if device.startswith("cuda"):
            _choose_attention_as_a_trace_would(device)
    stand_in = torch.fx.Graph()
    for name in outline.custom_ops:
        stand_in.call_function(torch.fx.graph_module._get_attr(torch.ops, name))
    stand_in.output(())
    module = torch.fx.GraphModule(torch.nn.Module(), stand_in)
    inputs = [torch.empty(0, device=device) for device in outline.devices]
    facts = cache.facts("aot", GraphSubject(module, inputs))
    details = codecache.FxGraphHashDetails(module, inputs, {}, [])
    inductor = codecache.FxGraphCachePickler(module).get_hash(details)
    return facts, {**configs.of_lowering(), "one of Inductor's settings": inductor}


def load(cache: Cache, torch_key: str, guards: str) -> Callable[..., Any] | None:
    """Load a graph as torch would after its own lookup, but without traced inputs for its guards.

    Those guards are among the trace's, so the entry to take is the one that has the same.
    """
    from torch._functorch._aot_autograd import aot_autograd_result, autograd_cache
    from torch.compiler._cache import CacheArtifactManager

    def find() -> Any:
        return autograd_cache.AOTAutogradCache.find_guarded_entry(
            torch_key, True, None, lambda its_guards, _: its_guards == guards, []
        )

    shape_env = torch.fx.experimental.symbolic_shapes.ShapeEnv()
    context = torch._guards.TracingContext(torch._subclasses.FakeTensorMode(shape_env=shape_env))
    with torch._guards.tracing(context), graph_loading.loading(cache, "aot") as attempt:
        entry, content, _ = find()
        if entry is None:
            return None
        try:
            compiled = aot_autograd_result.deserialize_bundled_cache_entry(entry)
        except Exception as error:  # noqa: BLE001 - the frame is traced instead
            attempt.lookup.miss(Miss.INCOMPLETE, describe(error))
            return None
    # A hit of torch's own would leave a count, and the entry for Mega-Cache.
    torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] += 1
    artifact_type = autograd_cache.AOTAutogradCacheArtifact.type()
    CacheArtifactManager.record_artifact(artifact_type, torch_key, content)
    return torch._dynamo.disable(compiled)  # type: ignore[no-any-return]
