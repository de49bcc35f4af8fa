"""Graphs that say "cuda" with no index, after `set_device`."""

import sys

import torch
from gpu_steps import events
from probe import report
from torch._dynamo.utils import counters

torch.cuda.set_device(int(sys.argv[1]))
results = [
    torch.compile(lambda n: torch.ones(n, device="cuda") + 1)(8),
    torch.compile(lambda x: x.to("cuda") * 3)(torch.ones(8)),
    torch.compile(lambda x: x.cuda() - 3)(torch.ones(8)),
]
contexts = [int(event["device"]) for event in events() if event["event"] == "context"]
# The input says nothing of where the second result goes.
pair = torch.compile(lambda x: (x * 5, torch.zeros(4, device="cuda")))(torch.ones(8).to("cuda:0"))
report(
    devices=[tensor.device.index for tensor in (*results, pair[1])],
    contexts=contexts,
    traced=counters["stats"]["calls_captured"],
)
