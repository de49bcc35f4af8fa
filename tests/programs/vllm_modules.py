"""Has vLLM compile the modules in `programs.json` on the GPU that `DEVICE` names.

A program defines `f(self, x)`, and may define `setup(self)`. `INDEX` and `DEVICE` are its GPU.
"""

import importlib
import json
import os
from pathlib import Path

import torch
from gpu_steps import check, events, measure
from probe import report
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context

MODULE = """\
import os, torch
import torch.nn.functional as F
from vllm.compilation.decorators import support_torch_compile
INDEX = int(os.environ["DEVICE"])
DEVICE = torch.device("cuda", INDEX)
def setup(self): pass
{source}
@support_torch_compile(dynamic_arg_dims={{"x": 0}})
class Model{number}(torch.nn.Module):
    def __init__(self, prefix: str = ""):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(32, 32).to(DEVICE))
        setup(self)
    def forward(self, x: torch.Tensor):
        return f(self, x)
"""
INDEX = int(os.environ["DEVICE"])
torch.cuda.set_device(INDEX)


def allocations():
    stats = torch.cuda.memory_stats(INDEX)
    return [stats[f"{what}.all.allocated"] for what in ("allocation", "requested_bytes")]


def play(model_class):
    config = VllmConfig(compilation_config=CompilationConfig(mode=3, cudagraph_mode="NONE"))
    x, last = torch.ones(8, 32).to(INDEX), {}

    def step():
        before = allocations()
        results = torch.utils._pytree.tree_leaves(model(x))
        last["results"] = [str(it.device if torch.is_tensor(it) else it) for it in results]
        last["allocations"] = [now - was for now, was in zip(allocations(), before, strict=True)]

    with set_current_vllm_config(config), set_forward_context(None, config), torch.no_grad():
        model = model_class()
        return [*check(step, None, x=x), last]


cases = {}
for number, (name, source) in enumerate(json.loads(Path("programs.json").read_text()).items()):
    Path(f"program{number}.py").write_text(MODULE.format(source=source, number=number))
    importlib.invalidate_caches()
    model_class = getattr(importlib.import_module(f"program{number}"), f"Model{number}")
    cases[name] = measure(lambda: play(model_class))  # noqa: B023
    cases[name]["contexts"] = [it["device"] for it in events() if it["event"] == "context"]
report(cases=cases)
