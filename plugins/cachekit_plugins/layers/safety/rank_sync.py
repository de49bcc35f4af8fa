"""Settings under which the ranks of a job run collectives while they compile."""

import sys

from cachekit_plugins.fingerprints import distributed

_FUNCTORCH, _INDUCTOR = "torch._functorch.config", "torch._inductor.config"
_SPMD_CHECK = "aten_distributed_optimizations.spmd_check"
_IN_DYNAMO = (("torch._dynamo.config", "enable_compiler_collectives"),)
_IN_AOTAUTOGRAD = ((_FUNCTORCH, "_sync_decision_cross_ranks"),)
# From torch 2.16, the ranks can agree on a hit, and take it only if all of them have it.
_AGREE_ON_HITS = ((_FUNCTORCH, "_sync_cache_decision_cross_ranks"),)
_IN_INDUCTOR = (
    (_INDUCTOR, "distributed_max_autotune_gemm"),
    (_INDUCTOR, "aten_distributed_optimizations.enable_overlap_scheduling"),
    ("torch._inductor.config_comms", "runtime_estimations_align_across_all_distributed_ranks"),
)


def hit_could_hang(kind: str) -> bool:
    """A rank that hits would skip a collective in which a rank that misses waits for it."""
    if kind == "aot" and _any_on(_IN_AOTAUTOGRAD) and not _any_on(_AGREE_ON_HITS):
        return True
    return _any_on(_IN_INDUCTOR) or _compares_graphs()


def waiting_could_hang() -> bool:
    """The holder of a lease would wait in a collective for the rank that waits for the lease."""
    return _any_on((*_IN_DYNAMO, *_IN_AOTAUTOGRAD, *_AGREE_ON_HITS)) or hit_could_hang("fx")


def _compares_graphs() -> bool:
    if not _any_on(((_INDUCTOR, _SPMD_CHECK),)):
        return False
    # torch 2.12 has it on by default, and runs it only along with a reordering of collectives.
    config = sys.modules[_INDUCTOR]
    return bool(config.reorder_for_compute_comm_overlap or not config._config[_SPMD_CHECK].default)


def _any_on(settings: tuple[tuple[str, str], ...]) -> bool:
    if not distributed.is_initialized():
        return False
    return sys.modules["torch.distributed"].get_world_size() > 1 and any(
        getattr(sys.modules.get(module), name, False) for module, name in settings
    )
