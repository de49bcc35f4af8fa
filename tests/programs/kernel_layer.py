"""Kernels through `AsyncCompile.triton`, as a compiled graph asks for them.

Each argument is JSON: the options of `inductor_kernels.source`, `static`, and `tune`, the block
size to record as the winner.
"""

import copy
import json
import pickle
import sys

import inductor_kernels
from probe import report
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.triton_bundler import TritonBundler

if config.compile_threads > 1:
    AsyncCompile.use_process_pool()
    AsyncCompile._ready_future.result()

TritonBundler.begin_compile()  # As around a graph that is being compiled.
kernels = []
for options in map(json.loads, sys.argv[1:]):
    winner = options.pop("tune", None)
    with config.patch(use_static_triton_launcher=options.pop("static", True)):
        kernel = AsyncCompile().triton("scale", inductor_kernels.source(**options))
        if config.compile_threads > 1:
            kernel.future.result()  # As the GEMM autotuner does.
            kernel = kernel.result()
    for result in kernel.compile_results if kernel.is_statically_launchable() else ():
        result.reload_cubin_path()  # As `make_launcher` does.
    kernels.append(inductor_kernels.describe(kernel))
    if winner:
        best = copy.deepcopy(kernel.compile_results[0].config)
        best.kwargs["XBLOCK"] = winner
        kernel.fn = kernel.fn if kernel.fn.fn else kernel._reload_kernel().fn
        kernel._precompile_config(best)
        kernel.save_cache_hook(best, 10**9, found_by_coordesc=options.get("descent", False))
bundle = pickle.dumps(TritonBundler.collect()[0])
assert b"cachekit_plugins" not in bundle  # Mega-Cache may hand it to a process without us.
report(kernels=kernels, bundled=len(pickle.loads(bundle).static_autotuners))
