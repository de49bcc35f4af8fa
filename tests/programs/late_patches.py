"""The places that count as patched: after ordinary use of torch, and with the cache on late."""

import copy

import torch
import torch._inductor.compile_fx
from probe import report
from torch._inductor.codegen.cpp import CppOverrides
from torch._inductor.lowering import lowerings, register_lowering

import cachekit
from cachekit_plugins.fingerprints import places

findings = {}
cachekit.enable()
findings["when late"] = sorted(places.find().values)

model, x = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.ones(2, 3, 8)
with torch.autocast("cpu"):
    copy.deepcopy(model)(x).sum().backward()
torch.optim.AdamW(model.parameters()).step()
torch.func.vmap(torch.func.grad(lambda x: x.sin().sum()))(x)
torch.export.export(torch.nn.Linear(8, 2), (x,)).run_decompositions()
torch.compile(model.linear1, options={"fallback_by_default": True})(x).sum().backward()
torch._dynamo.reset()
torch._inductor.utils.clear_caches()
findings["after use"] = sorted(places.find().values)

cachekit.disable()
torch.sin = torch.cos
torch.nn.functional.gelu = torch.nn.functional.silu
CppOverrides.sin = staticmethod(lambda x: x)
del lowerings[torch.ops.aten.erf.default]
register_lowering(torch.ops.aten.erf.default)(lambda x: x)
cachekit.enable()
report(**findings, **{"patched before": sorted(places.find().values)})
