"""Reports, as expressions, the places in torch whose code a compile calls before its last pass."""

import sys
import types

import torch
from probe import report
from torch._inductor.decomposition import decompositions

torch._inductor.config.fallback_by_default = True
called = set()


def note(frame, event, _):
    if event == "call":
        called.add(frame.f_code)


def function(x):
    return torch.nn.functional.silu(x) + 100


def stop(graph):
    sys.setprofile(None)


def is_called(value):
    return type(value) is types.FunctionType and value.__code__ in called


def places():
    stages = ("torch._functorch", "torch._inductor", "torch._subclasses", "torch.fx")
    for name, module in sorted(sys.modules.items()):
        for member, value in sorted(vars(module).items()) if name.startswith(stages) else ():
            place = f"importlib.import_module({name!r}).{member}"
            if is_called(value) and value.__module__ == name:
                yield "function", place
            elif type(value) is type and value.__module__ == name:
                methods = (it for it, method in sorted(vars(value).items()) if is_called(method))
                yield from (("method", f"{place}.{it}") for it in methods if it[:2] != "__")
    table = "importlib.import_module('torch._inductor.decomposition').decompositions"
    assert torch.ops.aten.silu.default in decompositions
    yield "table entry", f"{table}[torch.ops.aten.silu.default]"


def backend(module, inputs):
    sys.setprofile(note)
    return torch._inductor.compile(module, inputs, {"post_grad_custom_post_pass": stop})


torch.compile(lambda x: x.cos())(torch.ones(2))  # What runs only once is left out.
torch.compile(function, backend=backend)(torch.ones(3, 4))
found = {}
for kind, place in places():
    found.setdefault(kind, []).append(place)
report(places=found)
