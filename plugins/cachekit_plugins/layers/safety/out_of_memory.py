"""torch takes a benchmark that ran out of memory for a slow kernel. Its allocator counts them."""

import sys


def count() -> int:
    """How many allocations have failed on this process's GPUs so far."""
    cuda = sys.modules["torch"].cuda
    devices = range(cuda.device_count()) if cuda.is_initialized() else ()
    try:
        return sum(cuda.memory_stats_as_nested_dict(it).get("num_ooms", 0) for it in devices)
    except RuntimeError:  # A pluggable allocator keeps no statistics.
        return 0
