"""Kernels inside a graph entry's bundle, pickled by torch itself, and a MultiKernel over them."""

import pickle
import sys
from pathlib import Path

import inductor_kernels
from probe import report
from torch._inductor.async_compile import AsyncCompile, CompiledTritonKernels
from torch._inductor.triton_bundler import TritonBundler

path = Path(sys.argv[1])
writing = not path.exists()
if writing:
    TritonBundler.begin_compile()
else:
    TritonBundler.read_and_emit(pickle.loads(path.read_bytes()))
from_bundle = len(CompiledTritonKernels._cache)

kernels = [AsyncCompile().triton("scale", inductor_kernels.source(factor)) for factor in (2, 3)]
multi_kernel = AsyncCompile().multi_kernel("multi_kernel_0", kernels, {})
findings = [inductor_kernels.describe(kernel) for kernel in kernels]
picked = multi_kernel.picked_kernel
if writing:
    path.write_bytes(pickle.dumps(TritonBundler.collect()[0]))
    multi_kernel.picked_kernel = 1
    multi_kernel.store_cache()
    kernels[1].save_cache_hook(kernels[1].compile_results[1].config, 10**9)
report(kernels=findings, from_bundle=from_bundle, picked=picked)
