"""A pass that reads its factor from a file. No key sees that where the user vouches for it."""

import sys
from pathlib import Path

import torch
from probe import report
from torch._dynamo.precompile_context import PrecompileContext
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass


class Scale(CustomGraphPass):
    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            node.update_arg(1, int(Path("factor").read_text()))

    def uuid(self):
        return "constant"


Path("factor").write_text(sys.argv[1])
config.fallback_by_default, config.post_grad_custom_post_pass = True, Scale()


def scale(x):
    return x * 7


factor = torch.compile(scale)(torch.ones(2))[0].item()
if torch._dynamo.config.caching_precompile:
    PrecompileContext.save_to_dynamo_cache()
report(factor=factor)
