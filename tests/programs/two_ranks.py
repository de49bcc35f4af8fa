"""Under torchrun, on gloo: both ranks compile at once, each with an empty disk and one store."""

import os
import tempfile

import torch
import torch.distributed as dist
from probe import report
from torch._dynamo.utils import counters
from torch._inductor import config_comms
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.distributed._functional_collectives import all_gather_tensor
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import cachekit
from cachekit_plugins.layers.safety import rank_sync

dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), dist.init_device_mesh("cpu", (2,))


def sliced():
    rows = distribute_tensor(torch.ones(4), mesh, [Shard(0)])
    factors = distribute_tensor(torch.arange(4.0), mesh, [Replicate()])
    return torch.compile(torch.mul)(rows, factors).full_tensor().tolist()


def bucketed():
    def gather(a, b):
        return [all_gather_tensor(tensor, 0, dist.group.WORLD) for tensor in (a, b)]

    compiled = torch.compile(gather, options={"bucket_all_gathers_fx": "all"})
    return torch.cat(compiled(torch.tensor([rank + 1.0]), torch.tensor([rank + 3.0]))).tolist()


class Talking(CustomGraphPass):
    def uuid(self):
        return "talking"

    def __call__(self, graph):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            dist.all_reduce(torch.ones(1))


def squared(**settings):
    with torch._inductor.config.patch(settings):
        return torch.compile(lambda x: x @ x)(torch.full((1, 1), 3.0)).tolist()


def aligned():
    with config_comms.patch(runtime_estimations_align_across_all_distributed_ranks=True):
        return squared()


def with_compiler_collectives():
    """torch runs these only on a GPU's backend, so this asks whether a rank would wait."""
    usually = rank_sync.may_wait()
    with torch._dynamo.config.patch(enable_compiler_collectives=True):
        return [usually, rank_sync.may_wait()]


OVERLAP = "aten_distributed_optimizations.enable_overlap_scheduling"
STEPS = {
    "sliced": sliced,
    "bucketed": bucketed,
    "talking": lambda: squared(post_grad_custom_post_pass=Talking()),
    "plain": squared,
    "tuned together": lambda: squared(distributed_max_autotune_gemm=True),
    "overlapped": lambda: squared(**{OVERLAP: True}),
    "aligned": aligned,
    "compiler collectives": with_compiler_collectives,
}
SPMD_CHECK = "aten_distributed_optimizations.spmd_check"
if SPMD_CHECK in torch._inductor.config._config:
    STEPS["checked"] = lambda: squared(**{SPMD_CHECK: True}, reorder_for_compute_comm_overlap=True)

findings = {}
# Each step is repeated at once, since some make a process group, which changes later keys.
for name, step in [item for item in STEPS.items() for _ in range(2)]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp()
    torch._dynamo.reset()
    counters.clear()
    dist.barrier()
    of_each = [None, None]
    dist.all_gather_object(of_each, [step(), counters["inductor"]["fxgraph_cache_miss"]])
    findings.setdefault(name, []).append(of_each)
    cachekit.flush()
if rank == 0:
    report(steps=findings)
dist.destroy_process_group()
