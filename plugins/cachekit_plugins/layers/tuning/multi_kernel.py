"""Which of a `MultiKernel`'s kernels is the fastest."""

import copy
import math
from types import ModuleType, SimpleNamespace
from typing import Any

from cachekit import Cache, Layer, Stage
from cachekit_plugins.layers.tuning import measurements

CHOICE = measurements.kind("multi_kernel", Stage.CHOOSING, "torch", "gpu")
LAYER = Layer("multi_kernel", kinds=[CHOICE])
_CALL = "torch._inductor.codegen.multi_kernel:MultiKernelCall"


def _name_on_gpu_zero(call: Any) -> list[str]:
    moved = copy.copy(call)
    moved._kernels = [
        SimpleNamespace(
            fn=kernel.fn,
            size_hints=kernel.size_hints,
            triton_meta={**kernel.triton_meta, "device": 0},
        )
        for kernel in call.kernels
    ]
    return [moved.cache_file_path().name]


@LAYER.wrap(f"{_CALL}.load_cache", requires="MultiKernelCall.cache_file_path")
def _load_cache(cache: Cache, module: ModuleType, original: Any, self: Any) -> None:
    """Serves a choice that this disk lacks."""
    original(self)
    if type(self) is not module.MultiKernelCall:  # Its subclass picks anew for each shape.
        return
    places = range(len(self.kernels))
    # The claim is kept for the first launch, which may be on a thread with other settings.
    claim = self.cachekit_claim = cache.claim(
        CHOICE,
        self.multi_kernel_name,
        lambda: _name_on_gpu_zero(self),
        lambda files: places.index(measurements.decode(files)),
    )
    if self.picked_kernel is None or not claim.touch():
        self.picked_kernel = claim.value if claim.load() else None


@LAYER.wrap(f"{_CALL}.benchmark_sub_kernels")
def _benchmark_sub_kernels(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets one process time the kernels, and the others take its choice."""
    if (claim := vars(self).pop("cachekit_claim", None)) is None:
        return original(self, *args, **kwargs)
    with claim:
        if claim.hit:
            return [float(number != claim.value) for number in range(len(self.kernels))]
        times = original(self, *args, **kwargs)
        if all(map(math.isfinite, times)):
            claim.store(lambda: measurements.encode(times.index(min(times))))
    return times
