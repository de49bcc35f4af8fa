"""What the programs of the GPU suite share: running a step, and counting what the device did."""

import os

import device_log
import torch
from torch._dynamo.utils import counters
from torch._inductor.async_compile import AsyncCompile

import cachekit

LOG = device_log.path()
_real_timings = []

if LOG:
    torch.backends.cuda.enable_cudnn_sdp(False)  # The null GPU has no cuDNN.
else:

    def _counted(start, end, elapsed_time=torch.cuda.Event.elapsed_time):
        _real_timings.append(None)
        return elapsed_time(start, end)

    torch.cuda.Event.elapsed_time = _counted

if os.environ.get("START_WORKERS"):  # Otherwise torch compiles in this process until they are up.
    AsyncCompile.use_process_pool()
    AsyncCompile._ready_future.result()


def events():
    return (
        [event for event in device_log.read(LOG) if event["pid"] == str(os.getpid())] if LOG else []
    )


def timings():
    """Not Inductor's `benchmarking.*` counters, to which a hit adds those of its writer."""
    return len(_real_timings) + sum(event["event"] == "timing" for event in events())


def allocations(index):
    stats = torch.cuda.memory_stats(index)
    return [stats[f"{what}.all.allocated"] for what in ("allocation", "requested_bytes")]


def check(step, expected, tolerance=1e-3, **tensors):
    """On a real GPU it compares with `expected`. On a null one it returns what a step launches."""
    for _ in range(3):  # CUDA graphs warm up, record, and then replay.
        before, result = len(events()), step()
        if not LOG:
            torch.testing.assert_close(result, expected(), atol=tolerance, rtol=tolerance)
    return device_log.work_in(events()[before:], tensors)


def _counts():
    kinds = cachekit.stats()["kinds"]
    return {
        "timings": timings(),
        "calls traced": counters["stats"]["calls_captured"],
        "graphs compiled": counters["inductor"]["fxgraph_cache_miss"],
        **{f"{kind} hits": counts["hits"] for kind, counts in kinds.items()},
    }


def measure(case):
    before = _counts()
    launches = case()
    counts = {name: count - before.get(name, 0) for name, count in _counts().items()}
    return {"launches": launches, **counts}
