"""Runs cases of `on_gpu` in step with other processes, which meet in the folder `MEETING`."""

import os
import sys
import time
from pathlib import Path

import on_gpu
import torch
from gpu_steps import measure
from probe import report
from torch._inductor.graph import GraphLowering

folder, size = Path(os.environ["MEETING"]), int(os.environ["PROCESSES"])


def meet(name):
    (folder / f"{name} {os.getpid()}").touch()
    while len(list(folder.glob(f"{name} *"))) < size:
        time.sleep(0.01)


def many_kernels():
    inputs = [torch.ones(4096 + 64 * n).cuda() for n in range(6)]
    return on_gpu.compare(lambda *all_: [x.sin() + n for n, x in enumerate(all_)], *inputs)


def build_together(graph, compile_to_module=GraphLowering.compile_to_module):
    """Otherwise one process may be done with its kernels before the other has lowered its graph."""
    if name == "many kernels":
        meet("lowered")
    return compile_to_module(graph)


GraphLowering.compile_to_module = build_together
cases = {}
for name in sys.argv[1:]:
    meet(name)
    cases[name] = measure({**on_gpu.CASES, "many kernels": many_kernels}[name])
report(cases=cases)
