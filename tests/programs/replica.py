"""Trains and serves a small model on the GPU of `LOCAL_RANK`, with a batch of the given size."""

import os
import sys

import torch
from gpu_steps import events
from probe import report
from torch._dynamo.utils import counters

torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
layers = [torch.nn.Linear(64, 32), torch.nn.GELU(), torch.nn.Linear(32, 8)]
model = torch.compile(torch.nn.Sequential(*layers).cuda())
batch = torch.ones(int(sys.argv[1]), 64).cuda()
torch._dynamo.mark_dynamic(batch, 0)
model(batch).sum().backward()
with torch.no_grad():
    result = model(batch)
report(
    shape=list(result.shape),
    contexts=[int(event["device"]) for event in events() if event["event"] == "context"],
    traced=counters["stats"]["calls_captured"],
)
