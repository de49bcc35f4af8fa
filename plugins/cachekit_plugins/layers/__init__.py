"""The built-in layers. Each helps when the one above it misses."""

from cachekit import Layer, hookimpl


@hookimpl
def cachekit_layers() -> list[Layer]:
    # Here and not above: the command line loads every plugin, and needs no layer.
    from cachekit_plugins.layers import (
        best_configs,
        bundles,
        cpp,
        graph_keys,
        graphs,
        isa_probes,
        kernels,
        leases,
        privacy,
        shape_profiles,
        timings,
        triton_autotune,
        triton_files,
        triton_modules,
        workers,
    )

    return [
        privacy.TORCH_REDIS,
        privacy.LAYER,
        workers.LAYER,
        graph_keys.LAYER,
        bundles.LAYER,
        cpp.LAYER,
        isa_probes.LAYER,
        graphs.LAYER,
        leases.LAYER,
        triton_files.LAYER,
        triton_modules.LAYER,
        kernels.LAYER,
        best_configs.LAYER,
        timings.GEMM,
        timings.MULTI_KERNEL,
        triton_autotune.LAYER,
        shape_profiles.LAYER,
    ]
