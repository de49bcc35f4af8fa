"""Under torchrun: DDP steps on gloo, with each rank's store chosen step by step.

Each argument is one step: a URL for each rank, with commas between. "sync" makes the ranks agree
on their partitioning, which is a collective inside the compiler.
"""

import copy
import os
import sys
import tempfile

import torch
import torch.distributed as dist
from probe import report
from torch._dynamo.utils import counters

import cachekit


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (torch.nn.Linear(8, 8, bias=False) for _ in range(2))

    def forward(self, x):
        return self.second(self.first(x))


def of_each_rank(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


dist.init_process_group("gloo")
rank = dist.get_rank()
steps = []
for step in sys.argv[1:]:
    urls = step.split(",")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    torch._dynamo.reset()
    counters.clear()
    cachekit.enable(urls[rank])

    torch.manual_seed(0)
    model = Model()
    reference, batches = copy.deepcopy(model), torch.randn(2, 4, 8)
    with torch._functorch.config.patch(_sync_decision_cross_ranks="sync" in urls):
        compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
        compiled(batches[rank]).backward(torch.ones(4, 8))
    (reference(batches).sum() / 2).backward()
    torch.testing.assert_close(
        *([p.grad for p in module.parameters()] for module in (model, reference))
    )

    cachekit.flush()
    steps.append(of_each_rank(counters["inductor"]["fxgraph_cache_hit"]))
if rank == 0:
    report(fx_hits=steps)
dist.destroy_process_group()
