"""One machine of a fleet: it gets ready, waits for the signal, and runs a training step.

The first machine to start a C++ build stalls there, and names itself, so that it can be killed.
"""

import copy
import os
import sys
import time
from pathlib import Path

import torch
import torch._inductor.compile_fx
from probe import report
from torch._inductor.async_compile import AsyncCompile

meeting = Path(sys.argv[1])
torch.manual_seed(0)
model, x = (
    torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Tanh()),
    torch.randn(4, 8),
)
reference = copy.deepcopy(model)
build = AsyncCompile.cpp_pybinding


def stall_if_first(*arguments):
    try:
        (meeting / "holder").symlink_to(str(os.getpid()))
    except FileExistsError:
        return build(*arguments)
    return time.sleep(3600)


AsyncCompile.cpp_pybinding = stall_if_first
(meeting / f"ready-{os.getpid()}").touch()
while not (meeting / "go").exists():
    time.sleep(0.02)

outputs = [module(x) for module in (torch.compile(model), reference)]
for output in outputs:
    output.backward(torch.ones(4, 8))
torch.testing.assert_close(*outputs)
torch.testing.assert_close(model[0].weight.grad, reference[0].weight.grad)
report()
