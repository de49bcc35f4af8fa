"""Moves a pickled graph from its writer's GPU to the reader's, without touching the former."""

import ast
import dataclasses
import io
import re
from collections.abc import Callable
from typing import Any

from cachekit_plugins.common import gpu_text, pickle_steps
from cachekit_plugins.handles import autotuners
from cachekit_plugins.layers.graphs import graph_checks

_KERNEL = re.compile(r"async_compile\.triton\('\w+', ('''.*?''')", re.DOTALL)


class Relocation:
    """Texts and devices are rewritten in the pickle, storages as it loads, and numbers after."""

    def __init__(self, old: int, new: int) -> None:
        self._old, self._new = old, new

    def of_pickle(
        self,
        pickled: bytes,
        of_nested: Callable[[bytes], bytes] | None = None,
        *,
        with_texts: bool = True,
    ) -> bytes:
        """`of_nested` rewrites each pickle that this one holds as bytes."""
        parts = []
        for step in pickle_steps.of(pickled):
            value, code = step.value, step.code
            if type(value) is str and with_texts and gpu_text.ANY_INDEX.search(value):
                code = pickle_steps.pushing(gpu_text.moved(value, self._old, self._new))
            elif step.before == (("torch", "device"), "cuda") and value == self._old:
                code = pickle_steps.pushing(self._new)
            elif of_nested and pickle_steps.is_a_pickle(value):
                code = pickle_steps.pushing(of_nested(value))
            parts.append(code)
        return b"".join(parts)

    def substitute_for(self, module: str, name: str) -> Callable[..., Any] | None:
        return self._storage if (module, name) == ("torch.storage", "_load_from_bytes") else None

    def _storage(self, saved: bytes) -> Any:
        import torch

        places = {f"cuda:{self._old}": f"cuda:{self._new}"}
        return torch.load(io.BytesIO(saved), map_location=places, weights_only=False)

    def of_numbers(self, artifact: Any) -> None:
        metadata = getattr(artifact, "runtime_metadata", None)
        if getattr(metadata, "graphsafe_rng_state_index", None) is not None:
            metadata.graphsafe_rng_state_index = self._new  # type: ignore[union-attr]
        for graph in graph_checks.compiled_graphs(artifact):
            graph.device_idxs = type(graph.device_idxs)([self._new for _ in graph.device_idxs])
            boxed = graph.fx_kwargs.get("boxed_forward_device_index")
            if boxed is not None and boxed.value is not None:
                boxed.value = self._new
            if graph._triton_bundle:
                self._of_kernels(graph)

    def _of_kernels(self, graph: Any) -> None:
        """The generated code finds each loaded kernel by a hash of its source."""
        from torch._inductor.async_compile import CompiledTritonKernels

        key, bundle = CompiledTritonKernels.key, graph._triton_bundle
        sources = [source for _, source in getattr(graph, "kernel_sources", {}).values()]
        sources += map(ast.literal_eval, _KERNEL.findall(graph.source_code))
        keys = {key(gpu_text.moved(it, self._new, self._old)): key(it) for it in sources}
        bundle.kernel_artifacts[:] = [
            dataclasses.replace(it, device=self._new) for it in bundle.kernel_artifacts
        ]
        bundle.static_autotuners[:] = [
            dataclasses.replace(it, cache_key=keys[it.cache_key])
            for it in bundle.static_autotuners
            if it.cache_key in keys
        ]
        for autotuner in bundle.static_autotuners:
            autotuners.move_to_gpu(autotuner.kernel, self._new)
