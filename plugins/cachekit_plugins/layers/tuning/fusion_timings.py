"""The timings by which Inductor decides to fuse an epilogue into a template."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cachekit import Cache, Files, Patches
from cachekit_plugins.layers.safety import out_of_memory
from cachekit_plugins.layers.tuning import as_on_gpu_zero, measurements
from cachekit_plugins.layers.tuning.measurements import decode, encode

PATCHES = Patches()


@PATCHES.wrap("torch._inductor.codegen.triton:TritonScheduling.benchmark_codegened_module")
def _benchmark_codegened_module(
    cache: Cache, original: Any, self: Any, mod: Any, *args: Any, **kwargs: Any
) -> Any:
    """Serves the timing of a fused kernel, or has it measured and stored."""

    def identify() -> Iterator[str]:
        yield as_on_gpu_zero.benchmark_module(Path(mod.__file__).read_text())
        yield str(args[0] if args else kwargs.get("n_spills_threshold"))

    def restore(files: Files) -> tuple[float, str]:
        return float(decode(files)), mod.__file__

    # Such a caller wants the kernel's winner too, which only a real run leaves behind.
    must_run = kwargs.get("skip_perf_cache") or args[2:]
    if must_run:
        return original(self, mod, *args, **kwargs)
    claim = cache.claim(measurements.TIMING, "fusion", identify, restore)
    if (own := Path(mod.__file__).with_suffix(".kernel_perf")).exists() and claim.touch():
        return original(self, mod, *args, **kwargs)
    own.unlink(missing_ok=True)
    with claim:
        if claim.hit:
            return claim.value
        failures = out_of_memory.count()
        milliseconds, path = original(self, mod, *args, **kwargs)
        if out_of_memory.count() != failures:
            Path(path).with_suffix(".kernel_perf").unlink(missing_ok=True)
        elif math.isfinite(milliseconds):
            claim.store(lambda: encode(milliseconds))
    return milliseconds, path
