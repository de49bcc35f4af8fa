"""Loads the compiled graph of a trace, without traced inputs."""

from collections.abc import Sequence
from typing import Any

import torch

from cachekit import Cache, Miss
from cachekit.provisional import messages
from cachekit_plugins.layers.graphs import graph_loading
from cachekit_plugins.traces.ddp_split import Compiled
from cachekit_plugins.traces.deferred_imports import Deferral


def load(cache: Cache, torch_key: str, guards: str) -> Compiled | None:
    """Load a graph as torch would after its own lookup.

    Its guards are among the trace's, so the entry to take is the one that has the same.
    """
    from torch._functorch._aot_autograd import aot_autograd_result, autograd_cache
    from torch.compiler._cache import CacheArtifactManager

    def find() -> Any:
        return autograd_cache.AOTAutogradCache.find_guarded_entry(
            torch_key, True, None, lambda its_guards, _: its_guards == guards, []
        )

    shape_env = torch.fx.experimental.symbolic_shapes.ShapeEnv()
    context = torch._guards.TracingContext(torch._subclasses.FakeTensorMode(shape_env=shape_env))
    with (
        cache.state(Deferral).answering_imports(),
        torch._guards.tracing(context),
        graph_loading.loading(cache, "aot") as attempt,
    ):
        entry, content, _ = find()
        if entry is None:
            return None
        try:
            compiled: Compiled = aot_autograd_result.deserialize_bundled_cache_entry(entry)
        except Exception as error:  # noqa: BLE001 - the frame is traced instead
            attempt.lookup.miss(Miss.INCOMPLETE, messages.error_text(error))
            return None
    # A hit of torch's own would leave a count, and the entry for Mega-Cache.
    torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] += 1
    artifact_type = autograd_cache.AOTAutogradCacheArtifact.type()
    CacheArtifactManager.record_artifact(artifact_type, torch_key, content)
    return compiled


def as_installed(compiled: Compiled, held: Sequence[Any], *, bypasses_subclasses: bool) -> Compiled:
    """Add what AOTAutograd and Dynamo put around a graph. The tensors that it holds go first."""

    def with_held(*inputs: Any) -> Any:
        return compiled(*held, *inputs)

    inner = with_held if held else compiled

    # The trace has already been through the `__torch_function__` of each input.
    def without_torch_function(*inputs: Any) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return inner(*inputs)

    outer: Compiled = torch._dynamo.disable(
        without_torch_function if bypasses_subclasses else inner
    )
    return outer
