"""Which of a `MultiKernel`'s kernels is the fastest."""

import copy
import math
import time
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from cachekit import Cache, Files, Key, Layer, Seams, Stage
from cachekit_plugins.common import switches
from cachekit_plugins.layers.tuning import benchmark_leases, measurements


def _name_on_first_device(call: Any) -> list[str]:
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


def _restorer(call: Any) -> Callable[[Files], int]:
    return lambda files: range(len(call.kernels)).index(measurements.decode(files))


def _attach(cache: Cache, multi_kernel: ModuleType, seams: Seams) -> None:
    def key_for(call: Any) -> Key | None:
        # Its subclass picks anew for each shape, and keeps no file.
        if switches.tuning_switched_off() or type(call) is not multi_kernel.MultiKernelCall:
            return None
        return cache.key(
            "multi_kernel", call.multi_kernel_name, lambda: _name_on_first_device(call)
        )

    def load_cache(original: Any, self: Any) -> None:
        original(self)
        # The key is kept for the first launch, which may be on a thread with other settings.
        key = self.cachekit_key = key_for(self)
        if key and self.picked_kernel is not None:
            cache.touch(key)
        elif key:
            self.picked_kernel = cache.load(key, _restorer(self))

    def benchmark_sub_kernels(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        key = getattr(self, "cachekit_key", None)
        with benchmark_leases.measuring(cache, key, _restorer(self), Stage.CHOOSING) as picked:
            if picked is not None:
                return [float(number != picked) for number in range(len(self.kernels))]
            started = time.monotonic()
            times = original(self, *args, **kwargs)
            if key and all(map(math.isfinite, times)):
                fastest = times.index(min(times))
                cache.save(key, lambda: measurements.encode(fastest), time.monotonic() - started)
        return times

    seams.require(multi_kernel.MultiKernelCall, "cache_file_path", "kernels")
    seams.wrap(multi_kernel.MultiKernelCall, "load_cache", load_cache)
    seams.wrap(multi_kernel.MultiKernelCall, "benchmark_sub_kernels", benchmark_sub_kernels)


LAYER = Layer("multi_kernel", {"torch._inductor.codegen.multi_kernel": _attach})
