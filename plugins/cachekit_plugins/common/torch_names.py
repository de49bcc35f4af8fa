"""The releases of torch that cachekit knows, and the private names that its soundness rests on.

A name that is read with a default, or found by a pattern, would pass for switched off if a release
renamed it. Each is therefore listed here, and its layer turns off where it is missing.
"""

import functools
import sys
from typing import Any, NamedTuple

from cachekit import SeamMismatch

OLDEST, NEWEST = (2, 11), (2, 16)
SUPPORTED = "torch {}.{} to {}.{}".format(*OLDEST, *NEWEST)

# A backward that is compiled later enters at the second.
COMPILE_ENTRIES = [f"torch._inductor.compile_fx:{it}" for it in ("compile_fx", "_compile_fx_inner")]


class Name(NamedTuple):
    """An attribute of one of torch's modules, and the first release that has it."""

    module: str
    path: str
    since: tuple[int, int] = OLDEST

    def read(self) -> Any:
        """Return None in a release from before the name, or while its module is not imported."""
        if release() < self.since or self.module not in sys.modules:
            return None
        return functools.reduce(getattr, self.path.split("."), sys.modules[self.module])


_NATIVE = "torch._C"
_DYNAMO, _FUNCTORCH = "torch._dynamo.config", "torch._functorch.config"
_INDUCTOR, _COMMS = "torch._inductor.config", "torch._inductor.config_comms"

COMPILER_COLLECTIVES = Name(_DYNAMO, "enable_compiler_collectives")
PARTITIONER_SYNC = Name(_FUNCTORCH, "_sync_decision_cross_ranks")
AGREE_ON_HITS = Name(_FUNCTORCH, "_sync_cache_decision_cross_ranks", since=(2, 15))
DISTRIBUTED_TUNING = Name(_INDUCTOR, "distributed_max_autotune_gemm")
OVERLAP_SCHEDULING = Name(_INDUCTOR, "aten_distributed_optimizations.enable_overlap_scheduling")
SPMD_CHECK = Name(_INDUCTOR, "aten_distributed_optimizations.spmd_check", since=(2, 12))
ALIGNED_ESTIMATES = Name(_COMMS, "runtime_estimations_align_across_all_distributed_ranks")
LOWERINGS = Name("torch._inductor.lowering", "lowerings")
DECOMPOSITIONS = Name("torch._inductor.decomposition", "decompositions")

_GETTERS = """flash_sdp_enabled fa3_sdp_enabled mem_efficient_sdp_enabled math_sdp_enabled
    cudnn_sdp_enabled overrideable_sdp_enabled sdp_priority_order math_sdp_allow_fp16_bf16_reduction
    mkldnn_enabled mkldnn_deterministic nnpack_enabled cudnn_enabled cudnn_benchmark
    cudnn_deterministic cublas_allow_fp16_accumulation qengine rocm_fa_preferred_backend"""
NAMES = (
    *(COMPILER_COLLECTIVES, PARTITIONER_SYNC, AGREE_ON_HITS, DISTRIBUTED_TUNING),
    *(OVERLAP_SCHEDULING, SPMD_CHECK, ALIGNED_ESTIMATES, LOWERINGS, DECOMPOSITIONS),
    *(Name(_NATIVE, f"_get_{getter}") for getter in _GETTERS.split()),
    Name(_NATIVE, "_get_fa4_sdp_enabled", since=(2, 16)),
    Name(_INDUCTOR, "_save_config_ignore"),
    Name(_INDUCTOR, "_cache_config_ignore_prefix"),
    Name(_FUNCTORCH, "_save_config_ignore"),
    Name("torch._inductor.decomposition", "extra_random_decomps"),
)
# `torch._C` is there long before torch is, so it is checked along with each of the others.
MODULES = sorted({name.module for name in NAMES} - {_NATIVE})


def release() -> tuple[int, ...]:
    return tuple(int(part) for part in sys.modules["torch"].__version__.split(".")[:2])


def is_known_release() -> bool:
    return OLDEST <= release() <= NEWEST


def require(module: str) -> None:
    """Raise `SeamMismatch` unless this is a known release, whose `module` has all its names."""
    # No signature tells what a release reads while it compiles, or leaves out of its keys.
    if not is_known_release():
        version = sys.modules["torch"].__version__
        raise SeamMismatch(f"this is torch {version}, and cachekit knows {SUPPORTED}")
    for name in NAMES:
        try:
            if name.module in (module, _NATIVE):
                name.read()
        except AttributeError:
            raise SeamMismatch(f"{name.module} has no {name.path}") from None
