"""A GEMM whose first template fails in its benchmark, in the way that the argument names."""

import sys
from pathlib import Path

import on_gpu
import torch
from gpu_steps import measure
from probe import report
from torch._inductor.select_algorithm import TritonTemplateCaller

benchmark, tried = TritonTemplateCaller.benchmark, []
Path("failure").write_text(sys.argv[1])  # No key sees a file, so the patch is alike in each run.


def failing(choice, *args, **kwargs):
    tried.append(choice.name)
    failure = Path("failure").read_text()
    if failure == "memory" and len(tried) == 1:
        torch.empty(1 << 40, device="cuda")
    if failure == "error" and len(tried) == 1:
        raise RuntimeError("the benchmark failed")
    return benchmark(choice, *args, **kwargs)


TritonTemplateCaller.benchmark = failing
report(cases={name: measure(on_gpu.CASES[name]) for name in sys.argv[2:]}, tried=tried)
