"""Moves a pickled graph from its writer's GPU to the reader's, without touching the former."""

import ast
import dataclasses
import io
import pickle
import pickletools
import re
from collections.abc import Callable
from typing import Any

from cachekit_plugins.common import gpu_text
from cachekit_plugins.handles import autotuners
from cachekit_plugins.layers.graphs import graph_checks

_KERNEL = re.compile(r"async_compile\.triton\('\w+', ('''.*?''')", re.DOTALL)


class Relocation:
    """Texts are rewritten in the pickle, devices while it is loaded, and plain numbers after."""

    def __init__(self, old: int, new: int) -> None:
        self._old, self._new = old, new

    def of_texts(self, pickled: bytes) -> bytes:
        """A pickle need not be divided into frames, so their lengths are left out."""
        steps = list(pickletools.genops(pickled))
        ends = [start for _, _, start in steps[1:]]
        parts = []
        for (operation, value, start), end in zip(steps, [*ends, None], strict=True):
            if "BINUNICODE" in operation.name and gpu_text.ANY_INDEX.search(text := str(value)):
                encoded = gpu_text.moved(text, self._old, self._new).encode(
                    "utf-8", "surrogatepass"
                )
                parts += [pickle.BINUNICODE, len(encoded).to_bytes(4, "little"), encoded]
            elif operation.name != "FRAME":
                parts.append(pickled[start:end])
        return b"".join(parts)

    def stand_in_for(self, module: str, name: str) -> Callable[..., Any] | None:
        stand_ins: dict[tuple[str, str], Callable[..., Any]] = {
            ("torch", "device"): self._device,
            ("torch.storage", "_load_from_bytes"): self._storage,
        }
        return stand_ins.get((module, name))

    def _device(self, *arguments: Any) -> Any:
        import torch

        is_old = arguments == ("cuda", self._old)
        return torch.device("cuda", self._new) if is_old else torch.device(*arguments)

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
