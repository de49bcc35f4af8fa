"""The Triton kernels inside a graph entry: which go in, and their repair when they come back."""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from cachekit import Cache, Layer, provisional

LAYER = Layer("bundles", needs=("folder_trust",))
# The binaries of the generated module that was loaded last. When a compile ends, that is its graph.
_latest_binaries: ContextVar[set[str] | None] = ContextVar("cachekit_binaries", default=None)


def _binaries_of(kernels: Iterable[Any]) -> set[str]:
    from torch._inductor.runtime.runtime_utils import triton_hash_to_path_key

    results = (result for kernel in kernels for result in kernel.compile_results)
    return {triton_hash_to_path_key(result.kernel.hash) for result in results}


def _has_its_binaries(autotuner: Any) -> bool:
    """Check this first, since torch prints a traceback for a kernel whose binaries are missing."""
    try:
        for result in autotuner.kernel.compile_results:
            result.reload_cubin_path()
    except RuntimeError:
        return False
    return True


@LAYER.wrap("torch._inductor.async_compile:AsyncCompile.wait")
def _wait(original: Any, self: Any, scope: dict[str, Any]) -> None:
    """Notes which binaries the generated module really uses."""
    from torch._inductor.runtime import triton_heuristics

    original(self, scope)
    held = list(scope.values())
    held += [
        k for value in held if "MultiKernelCall" in type(value).__name__ for k in value.kernels
    ]
    kernels = [value for value in held if isinstance(value, triton_heuristics.CachingAutotuner)]
    _latest_binaries.set(_binaries_of(kernels) if kernels else None)


@LAYER.wrap(
    "torch._inductor.triton_bundler:TritonBundler.load_autotuners",
    requires="TritonBundler._entries TritonBundler._static_autotuners",
)
def _load_autotuners(cache: Cache, original: Any, cls: Any, static_autotuners: Any) -> Any:
    """Repairs the locks and paths of the kernels in a graph."""
    repaired = []
    for autotuner in filter(_has_its_binaries, static_autotuners or ()):
        with cache.suppress_errors("fx", "repair a kernel"):
            provisional.repair_kernel(cache, autotuner.kernel)
            repaired.append(autotuner)
    return original(cls, repaired)


@LAYER.wrap("torch._inductor.triton_bundler:TritonBundler.begin_compile")
def _begin_compile(original: Any, cls: Any) -> None:
    """Forgets the binaries of the graph before."""
    _latest_binaries.set(None)
    original(cls)


@LAYER.wrap("torch._inductor.triton_bundler:TritonBundler.collect")
def _collect(original: Any, cls: Any) -> Any:
    """Bundles the binaries that the graph uses, and no others."""
    # After a benchmark, torch would take the candidates that it launched, and no other kernel.
    if (own := _latest_binaries.get()) and cls._entries is not None:
        static = [tuner for tuner in cls._static_autotuners if own & _binaries_of([tuner.kernel])]
        own = own | _binaries_of(tuner.kernel for tuner in static)
        entries = {entry.kernel_hash: entry for entry in cls._entries if entry.kernel_hash in own}
        cls._entries, cls._static_autotuners = list(entries.values()), static
        cls._winners = None
    return original(cls)
