"""Settings under which the ranks of a job run collectives while they compile."""

import sys

_FUNCTORCH = "torch._functorch.config"
_IN_DYNAMO = (("torch._dynamo.config", "enable_compiler_collectives"),)
_IN_AOTAUTOGRAD = ((_FUNCTORCH, "_sync_decision_cross_ranks"),)
# From torch 2.16, the ranks can agree on a hit, and take it only if all of them have it.
_AGREE_ON_HITS = ((_FUNCTORCH, "_sync_cache_decision_cross_ranks"),)
_IN_INDUCTOR = (
    ("torch._inductor.config", "distributed_max_autotune_gemm"),
    ("torch._inductor.config", "aten_distributed_optimizations.enable_overlap_scheduling"),
    ("torch._inductor.config_comms", "runtime_estimations_align_across_all_distributed_ranks"),
)


def hit_could_hang(kind: str) -> bool:
    """A rank that hits would skip a collective in which a rank that misses waits for it."""
    if kind == "aot" and _any_on(_IN_AOTAUTOGRAD) and not _any_on(_AGREE_ON_HITS):
        return True
    return _any_on(_IN_INDUCTOR)


def waiting_could_hang() -> bool:
    """The holder of a lease would wait in a collective for the rank that waits for the lease."""
    return _any_on((*_IN_DYNAMO, *_IN_AOTAUTOGRAD, *_AGREE_ON_HITS, *_IN_INDUCTOR))


def _any_on(settings: tuple[tuple[str, str], ...]) -> bool:
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return False
    return distributed.get_world_size() > 1 and any(
        getattr(sys.modules.get(module), name, False) for module, name in settings
    )
