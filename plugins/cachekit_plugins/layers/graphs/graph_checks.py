"""When a graph must not be shared, although its key and its guards allow it."""

import os
import sys
from typing import Any

from cachekit import Miss, Refused
from cachekit_plugins.common import switches
from cachekit_plugins.layers.safety import rank_sync

_GUARD_METHODS = ("evaluate_guards_expression", "produce_guards_expression", "get_pruned_guards")


def guards_are_skipped() -> bool:
    """Whether a graph would be taken, or saved, with no real check of the shapes it is good for."""
    from torch._inductor import codecache, config
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    if config.unsafe_skip_cache_dynamic_shape_guards:
        return True
    autograd_cache = sys.modules.get("torch._functorch._aot_autograd.autograd_cache")
    caches = [
        codecache.FxGraphCache,
        *([autograd_cache.AOTAutogradCache] if autograd_cache else []),
    ]
    for shape_env in (cache._get_shape_env() for cache in caches):
        # vLLM swaps in an environment that always says yes and records nothing.
        for name in _GUARD_METHODS if shape_env is not None else ():
            method = getattr(getattr(shape_env, name, None), "__func__", None)
            if method is not getattr(ShapeEnv, name) or not method.__module__.startswith("torch."):
                return True
    return False


def bypass_reason(kind: str) -> Miss | None:
    from torch._functorch import config as functorch_config
    from torch._inductor import config

    # An AOTAutograd entry is of no use without the FX graphs that it names or embeds.
    switched_off = config.fx_graph_remote_cache is False or (
        kind == "aot" and functorch_config.enable_remote_autograd_cache is False
    )
    if guards_are_skipped():
        return Miss.GUARDS_SKIPPED
    if switched_off or switches.caches_disabled():
        return Miss.SWITCHED_OFF
    return Miss.RANKS_COMMUNICATE if rank_sync.hit_could_hang(kind) else None


def compiled_graphs(artifact: Any) -> list[Any]:
    """An FX entry itself, or the graphs that are embedded in an AOTAutograd entry."""
    parts = [getattr(artifact, name, None) for name in ("compiled_fw", "compiled_bw")]
    candidates = [artifact, *(getattr(part, "result", None) for part in parts)]
    return [graph for graph in candidates if isinstance(getattr(graph, "source_code", None), str)]


def refuse_local_paths(source_code: str) -> None:
    """`cpp_wrapper` on a GPU, and CUTLASS, name files of this machine in the code that runs."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    folders = [folder + os.sep for folder in (cache_dir(), os.getenv("TRITON_CACHE_DIR")) if folder]
    for line in source_code.splitlines():
        if any(folder in line for folder in folders) and not line.lstrip().startswith(("#", "//")):
            raise Refused(f"its code names a file of this machine: {line.strip()[:160]}")
