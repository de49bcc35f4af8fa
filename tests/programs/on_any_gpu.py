"""Runs the programs in `programs.json` on the GPU that `DEVICE` names, and reports what each did.

A program defines `f`, and may define `OPTIONS`, `TRAINS`, and `ON_A_STREAM`. It finds its GPU in
`INDEX` and `DEVICE`.
"""

import contextlib
import importlib
import json
import os
from pathlib import Path

import torch
from gpu_steps import allocations, check, events, measure
from probe import report

HEADER = """\
import copy, os, torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
INDEX = int(os.environ["DEVICE"])
DEVICE = torch.device("cuda", INDEX)
def with_backward(name, rule):
    def copy(x: torch.Tensor) -> torch.Tensor: return x + 0
    op = torch.library.custom_op(f"any_gpu::{name}", copy, mutates_args=())
    op.register_fake(lambda x: torch.empty(x.shape, dtype=x.dtype, device=x.device))
    op.register_autograd(rule)
    return op
"""
INDEX = int(os.environ["DEVICE"])
torch.cuda.set_device(int(os.environ.get("CURRENT", INDEX)))


def run_module(module):
    trains = getattr(module, "TRAINS", False)
    x = torch.ones(32, 32).to(module.DEVICE).requires_grad_(trains)
    compiled, last = torch.compile(module.f, **getattr(module, "OPTIONS", {})), {}

    def step():
        before, x.grad = allocations(INDEX), None
        results = torch.utils._pytree.tree_leaves(compiled(x))
        if trains:
            results[0].sum().backward()
        last["results"] = [str(it.device if torch.is_tensor(it) else it) for it in results]
        last["allocations"] = [
            now - was for now, was in zip(allocations(INDEX), before, strict=True)
        ]

    is_on_a_stream = getattr(module, "ON_A_STREAM", False)
    with (
        torch.cuda.stream(torch.cuda.Stream(INDEX)) if is_on_a_stream else contextlib.nullcontext()
    ):
        return [*check(step, None, x=x), last]


cases = {}
for number, (name, source) in enumerate(json.loads(Path("programs.json").read_text()).items()):
    Path(f"program{number}.py").write_text(HEADER + source)
    importlib.invalidate_caches()
    with torch.compiler.config.patch(cache_key_tag=name):
        cases[name] = measure(lambda: run_module(importlib.import_module(f"program{number}")))  # noqa: B023
    cases[name]["contexts"] = [it["device"] for it in events() if it["event"] == "context"]
    torch.set_default_device(None)
report(cases=cases)
