"""Reports which kernels a hit unpacks and launches, and what a third party's rule left on them."""

import threading
from pathlib import Path

import on_gpu
import torch
from gpu_steps import measure
from probe import report
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.triton_bundler import TritonBundler

launched, bundled = [], []
run, unpack = CachingAutotuner.run, TritonBundler.read_and_emit


def run_under_its_lock(kernel, *args, **kwargs):
    with getattr(kernel, "vendor_lock", None) or threading.Lock():
        launched.append([kernel.fn.__name__, getattr(kernel, "vendor_saw", None)])
        return run(kernel, *args, **kwargs)


def count_and_unpack(bundle):
    files = (file.filename for kernel in bundle.kernel_artifacts for file in kernel.artifacts)
    bundled.append(sorted({Path(name).stem for name in files if name.endswith(".cubin")}))
    return unpack(bundle)


CachingAutotuner.run, TritonBundler.read_and_emit = (
    run_under_its_lock,
    staticmethod(count_and_unpack),
)
cases = {name: measure(on_gpu.CASES[name]) for name in ("multi_kernel", "max-autotune")}
torch.cuda.synchronize()
report(cases=cases, launched=launched, bundled=bundled)
