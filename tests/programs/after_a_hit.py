"""Reports what a program can see of its compiles. It must not run in a fork."""

import gc
import warnings
import weakref

import torch
import torch._inductor.config
from probe import report
from torch._dynamo.utils import counters

torch._inductor.config.fallback_by_default = True
seen, events = {}, []
torch._dynamo.on_compile_start(lambda _: events.append("start"))
torch._dynamo.on_compile_end(lambda _: events.append("end"))


def broken(model, x):
    x = model(x)
    torch._dynamo.graph_break()
    return torch.nn.functional.softmax(x)


gc.disable()
model = torch.nn.Linear(4, 4)
weight = weakref.ref(model.weight)
with torch.no_grad(), warnings.catch_warnings(record=True) as warned:
    warnings.simplefilter("always")
    torch.compile(broken)(model, torch.ones(2, 4))
del model
seen["freed"] = weight() is None
gc.enable()

seen["callbacks"] = events
seen["warned"] = any("Implicit dimension" in str(it.message) for it in warned)
seen["counts"] = [counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())]
with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
    torch.ones(2, 2) @ torch.ones(2, 2)
seen["flops"] = counter.get_total_flops()
seen["operator"] = hasattr(torch.ops.quantized_decomposed, "quantize_per_tensor")
seen["not imported by a compile"] = hasattr(torch.utils, "benchmark")
report(seen=seen, traced=counters["stats"]["calls_captured"])
