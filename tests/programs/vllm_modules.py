"""Has vLLM compile the modules in `programs.json` on the GPU that `DEVICE` names.

A program defines `f(self, x)`, or a whole `FORWARD` with its `ARGUMENTS`, and may define
`setup(self)` and the `DYNAMIC` dimensions of `x`. `INDEX` and `DEVICE` are its GPU.
"""

import importlib
import json
import os
from functools import partial
from pathlib import Path

import torch
from gpu_steps import allocations, check, events, measure
from probe import report
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context

MODULE = """\
import os, torch
import torch.nn.functional as F
from vllm.compilation.decorators import support_torch_compile
INDEX = int(os.environ["DEVICE"])
DEVICE = torch.device("cuda", INDEX)
ARGUMENTS, DYNAMIC = (), 0
def setup(self): pass
def FORWARD(self, x: torch.Tensor): return f(self, x)
{source}
FORWARD.__qualname__ = 'Model{number}.forward'  # vLLM tells its models apart by this.
@support_torch_compile(dynamic_arg_dims={{"x": DYNAMIC}})
class Model{number}(torch.nn.Module):
    def __init__(self, prefix: str = ""):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(32, 32).to(DEVICE))
        setup(self)
    forward = FORWARD
"""
INDEX = int(os.environ["DEVICE"])
torch.cuda.set_device(INDEX)


def run_module(model_class, arguments):
    config = VllmConfig(compilation_config=CompilationConfig(mode=3, cudagraph_mode="NONE"))
    x, last = torch.ones(8, 32).to(INDEX), {}

    def step():
        before = allocations(INDEX)
        results = torch.utils._pytree.tree_leaves(model(x, *arguments))
        last["results"] = [str(it.device if torch.is_tensor(it) else it) for it in results]
        last["allocations"] = [
            now - was for now, was in zip(allocations(INDEX), before, strict=True)
        ]

    with set_current_vllm_config(config), set_forward_context(None, config), torch.no_grad():
        model = model_class()
        return [*check(step, None, x=x), last]


cases = {}
for number, (name, source) in enumerate(json.loads(Path("programs.json").read_text()).items()):
    Path(f"program{number}.py").write_text(MODULE.format(source=source, number=number))
    importlib.invalidate_caches()
    module = importlib.import_module(f"program{number}")
    cases[name] = measure(partial(run_module, getattr(module, f"Model{number}"), module.ARGUMENTS))
    cases[name]["contexts"] = [it["device"] for it in events() if it["event"] == "context"]
report(cases=cases)
