"""The built-in layers. Each folder is a group, and each layer helps when the one above misses.

The modules are imported inside the hooks, since the command line loads every plugin.
"""

from dataclasses import replace
from types import ModuleType

from cachekit import Layer, hookimpl


def _layers_of(*modules: ModuleType) -> list[Layer]:
    return [replace(module.LAYER, group=module.__name__.split(".")[-2]) for module in modules]


@hookimpl
def cachekit_layers() -> list[Layer]:
    from cachekit_plugins.layers.cpp import aoti, build_times, cpp_kernels, isa_probes
    from cachekit_plugins.layers.graphs import (
        audit,
        autograd_functions,
        bundles,
        compile_leases,
        empty_graphs,
        graph_cache,
        graph_keys,
        meshes,
        shape_profiles,
        uncached_graphs,
    )
    from cachekit_plugins.layers.native import deep_gemm, ninja_layers, tilelang
    from cachekit_plugins.layers.safety import (
        folder_trust,
        privacy,
        rank_reads,
        torch_redis,
        workers,
    )
    from cachekit_plugins.layers.speedups import cpp_header, graph_breaks, idle_workers, vllm_start
    from cachekit_plugins.layers.triton import (
        inductor_kernels,
        kernel_order,
        triton_files,
        triton_modules,
    )
    from cachekit_plugins.layers.tuning import (
        best_configs,
        first_launch,
        flashinfer_tactics,
        helion_configs,
        multi_kernel,
        timings,
        triton_autotune,
    )
    from cachekit_plugins.layers.vllm import compiled_models

    # Where two layers wrap one function, the later one is called first.
    return [
        *_layers_of(torch_redis, privacy, workers, folder_trust, rank_reads, idle_workers),
        *_layers_of(graph_keys, bundles, cpp_kernels, build_times, cpp_header, isa_probes, aoti),
        *_layers_of(audit, graph_cache, compile_leases, shape_profiles, autograd_functions, meshes),
        *_layers_of(uncached_graphs, empty_graphs),
        *_layers_of(triton_files, triton_modules, inductor_kernels, kernel_order),
        *_layers_of(best_configs, first_launch, timings, multi_kernel, triton_autotune),
        *_layers_of(helion_configs, flashinfer_tactics),
        *_layers_of(compiled_models, vllm_start, graph_breaks, deep_gemm, tilelang),
        *(replace(layer, group="native") for layer in ninja_layers.LAYERS),
    ]


@hookimpl(specname="cachekit_layers", tryfirst=True)
def cachekit_outermost_layers() -> list[Layer]:
    """These attach last, so that they also wrap a frame that is served from a trace."""
    from cachekit_plugins.layers.graphs import tracing_time
    from cachekit_plugins.layers.safety import foreign_code, real_work
    from cachekit_plugins.layers.speedups import frame_stack, gc_tuning, hashing, program_prefetch

    speedups = _layers_of(hashing, frame_stack, gc_tuning, program_prefetch)
    return [*_layers_of(foreign_code), *speedups, *_layers_of(tracing_time, real_work)]
