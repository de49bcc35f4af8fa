"""Settings under which the ranks of a job run collectives while they compile."""

import sys

from cachekit_plugins.common import torch_names as names
from cachekit_plugins.fingerprints import distributed

_IN_INDUCTOR = (names.DISTRIBUTED_TUNING, names.OVERLAP_SCHEDULING, names.ALIGNED_ESTIMATES)


def hit_could_hang(kind: str) -> bool:
    """A rank that hits would skip a collective in which a rank that misses waits for it."""
    # Ranks that agree on hits take one only if all of them have it.
    if kind == "aot" and _any_on(names.PARTITIONER_SYNC) and not _any_on(names.AGREE_ON_HITS):
        return True
    return _any_on(*_IN_INDUCTOR) or _compares_graphs()


def may_wait() -> bool:
    """False where a lease's holder would wait in a collective for the rank that waits for it."""
    before_inductor = (names.COMPILER_COLLECTIVES, names.PARTITIONER_SYNC, names.AGREE_ON_HITS)
    return not (_any_on(*before_inductor) or hit_could_hang("fx"))


def _compares_graphs() -> bool:
    if not _any_on(names.SPMD_CHECK):
        return False
    # torch 2.12 has it on by default, and runs it only along with a reordering of collectives.
    config = sys.modules[names.SPMD_CHECK.module]
    is_on_by_default = config._config[names.SPMD_CHECK.path].default
    return bool(config.reorder_for_compute_comm_overlap or not is_on_by_default)


def _any_on(*settings: names.Name) -> bool:
    if not distributed.is_initialized():
        return False
    is_one_of_several = sys.modules["torch.distributed"].get_world_size() > 1
    return is_one_of_several and any(setting.read() for setting in settings)
