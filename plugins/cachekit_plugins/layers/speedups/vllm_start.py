"""Shortens the start of a vLLM worker, nearly half of which goes to garbage collections.

vLLM collects in full about ten times while it loads and profiles a model, and each collection
walks all that has been imported. From 0.35 on, vLLM freezes those objects itself meanwhile.
"""

import gc
import inspect
from typing import Any

from cachekit import Cache, Layer, Patches
from cachekit_plugins.layers.speedups import triton_hash

PATCHES = Patches()
_WORKER = "vllm.v1.worker.gpu_worker"


class _Heap:
    """The objects that were alive before the worker put anything on its GPU."""

    is_frozen = False

    def freeze(self) -> None:
        gc.collect()
        gc.freeze()
        self.is_frozen = True

    def unfreeze(self) -> None:
        if self.is_frozen:
            gc.unfreeze()
        self.is_frozen = False


@PATCHES.wrap(f"{_WORKER}:Worker.init_device")
def _init_device(cache: Cache, original: Any, self: Any) -> Any:
    """Hides the imported objects from the collector, and starts to hash Triton."""
    if "freeze_gc_heap" not in inspect.unwrap(original).__code__.co_names:
        cache.state(_Heap).freeze()
    triton_hash.start()
    return original(self)


@PATCHES.wrap(f"{_WORKER}:Worker.load_model")
def _load_model(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Finishes Triton's key, which the first call of the model needs."""
    result = original(*args, **kwargs)
    triton_hash.finish()
    return result


@PATCHES.wrap(f"{_WORKER}:freeze_gc_heap")
def _freeze_for_good(cache: Cache, original: Any) -> Any:
    """Lets vLLM's last collection see every object, since what survives it is never freed."""
    cache.state(_Heap).unfreeze()
    return original()


@PATCHES.wrap("vllm.v1.engine.core:EngineCore.__init__")
def _start_engine(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> None:
    """Leaves no object frozen after a start that has failed."""
    try:
        original(*args, **kwargs)
    finally:
        cache.state(_Heap).unfreeze()


LAYER = Layer("vllm_start", patches=PATCHES)
