"""The timings by which Inductor decides to fuse an epilogue into a template."""

import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from cachekit import Cache, Files, Seams, Stage
from cachekit_plugins.common import switches
from cachekit_plugins.layers.safety import out_of_memory
from cachekit_plugins.layers.tuning import benchmark_leases, first_device
from cachekit_plugins.layers.tuning.measurements import decode, encode


def attach(cache: Cache, codegen: ModuleType, seams: Seams) -> None:
    def benchmark_codegened_module(
        original: Any, self: Any, mod: Any, *args: Any, **kwargs: Any
    ) -> Any:
        def identify() -> Iterator[str]:
            yield first_device.benchmark_module(Path(mod.__file__).read_text())
            yield str(args[0] if args else kwargs.get("n_spills_threshold"))

        def restore(files: Files) -> tuple[float, str]:
            return float(decode(files)), mod.__file__

        # Such a caller wants the kernel's winner too, which only a real run leaves behind.
        must_run = kwargs.get("skip_perf_cache") or args[2:] or switches.tuning_switched_off()
        key = None if must_run else cache.key("timing", "fusion", identify)
        if key is None or os.path.exists(Path(mod.__file__).with_suffix(".kernel_perf")):
            return original(self, mod, *args, **kwargs)
        if stored := cache.load(key, restore):
            return stored
        with benchmark_leases.measuring(cache, key, restore, Stage.CHOOSING) as theirs:
            if theirs:
                return theirs
            started, failures = time.monotonic(), out_of_memory.count()
            milliseconds, path = original(self, mod, *args, **kwargs)
            if out_of_memory.count() != failures:
                Path(path).with_suffix(".kernel_perf").unlink(missing_ok=True)
            elif math.isfinite(milliseconds):
                cache.save(key, lambda: encode(milliseconds), time.monotonic() - started)
        return milliseconds, path

    seams.wrap(codegen.TritonScheduling, "benchmark_codegened_module", benchmark_codegened_module)
