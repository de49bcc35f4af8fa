"""The built-in layers. Each helps when the one above it misses."""

from cachekit import Layer, hookimpl


@hookimpl
def cachekit_layers() -> list[Layer]:
    # Here and not above: the command line loads every plugin, and needs no layer.
    from cachekit_plugins.layers import (
        audit,
        best_configs,
        bundles,
        cpp,
        cpp_header,
        first_launch,
        graph_breaks,
        graph_keys,
        graphs,
        hashing,
        idle_workers,
        inductor_import,
        isa_probes,
        kernel_order,
        kernels,
        key_listing,
        leases,
        multi_kernel,
        privacy,
        programs,
        rank_reads,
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
        idle_workers.LAYER,
        rank_reads.LAYER,
        graph_keys.LAYER,
        hashing.LAYER,
        bundles.LAYER,
        cpp.LAYER,
        cpp_header.LAYER,
        isa_probes.LAYER,
        audit.LAYER,
        graphs.LAYER,
        leases.LAYER,
        triton_files.LAYER,
        triton_modules.LAYER,
        kernels.LAYER,
        kernel_order.LAYER,
        best_configs.LAYER,
        first_launch.LAYER,
        timings.LAYER,
        multi_kernel.LAYER,
        triton_autotune.LAYER,
        shape_profiles.LAYER,
        programs.LAYER,
        inductor_import.LAYER,
        key_listing.LAYER,
        graph_breaks.LAYER,
    ]
