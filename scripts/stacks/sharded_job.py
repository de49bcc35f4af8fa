"""Under torchrun, on gloo: a few steps of each named kind of parallelism, compared with eager."""

import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from probe import report  # type: ignore[import-not-found]
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import cachekit


class Block(torch.nn.Module):  # type: ignore[misc]
    """It multiplies and adds only, so that there is little C++ to build."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = torch.nn.Linear(width, 2 * width, bias=False)
        self.down = torch.nn.Linear(2 * width, width, bias=False)

    def forward(self, x: Any) -> Any:
        return self.down(self.up(x))


def parallel(kind: str, blocks: list[Block], *, compiled: bool) -> Any:
    model = torch.nn.Sequential(*blocks)
    if kind.startswith("ddp"):
        cap = float(os.environ.get("BUCKET_MB", 25))
        model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=cap)
        return torch.compile(model) if compiled else model
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for block in blocks:
        if kind == "tp":
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if compiled:
            block.compile()
        if kind == "fsdp":
            fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh) if kind == "fsdp" else model


def losses(kind: str, *, compiled: bool) -> list[float]:
    # DDP splits a graph once it has a megabyte of weights.
    width = {"ddp": 8, "ddp-split": 384, "fsdp": 12, "tp": 16}[kind]
    torch.manual_seed(0)
    model = parallel(kind, [Block(width), Block(width)], compiled=compiled)
    torch.manual_seed(0 if kind == "tp" else dist.get_rank())
    batch = torch.randn(4, width, requires_grad=True)
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1, foreach=False), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        found.append(loss.item())
    return found


def main() -> None:
    dist.init_process_group("gloo")
    if url := os.environ.get(f"URL_OF_RANK_{dist.get_rank()}"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] += "-own"  # It must not see another rank's copies.
        cachekit.enable(url)
    ranks = {}
    for kind in sys.argv[1:]:
        torch._dynamo.reset()
        counters.clear()
        torch.testing.assert_close(losses(kind, compiled=True), losses(kind, compiled=False))
        own = {
            "traced": counters["stats"]["calls_captured"],
            "compiled": counters["inductor"]["fxgraph_cache_miss"],
            "graphs": counters["inductor"]["fxgraph_cache_hit"],
        }
        ranks[kind] = [own] * dist.get_world_size()
        dist.all_gather_object(ranks[kind], own)
    if dist.get_rank() == 0:
        traced = sum(rank["traced"] for each in ranks.values() for rank in each)
        report(ranks=ranks, calls_traced=traced)
    dist.destroy_process_group()


main()
