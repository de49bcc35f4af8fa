"""Which foreign code ties a compile to its GPU. `tests/gpu/test_any_gpu.py` runs such code."""

import runpy

import pytest

from cachekit_plugins.fingerprints import inventory

HEADER = """\
import argparse, functools, math, operator, torch
from torch import device as Device
RANK, FORMAT, OPTIONS = 0, "%s", {"device": 0}
HELD, SETTINGS = torch.device("cuda", 0), argparse.Namespace(device=0)
index_of, gpu_of = operator.attrgetter("device.index"), torch.Tensor.get_device
ones, move = functools.partial(torch.ones, device=0), torch.Tensor.to
def helper(where): return where.index
def rows(device): return device.index
def twice(x): return x * 2
def rule(x, y):
    """
PASS_IT_ON = (
    "return x * RANK + len(x) * math.sqrt(2)",
    "return torch.nn.functional.gelu(twice(x)).view(-1, max(x.shape))",
    "torch._check(x.dim() == 2); return x.new_empty(x.shape, dtype=torch.int8)",
    "return torch.empty(x.shape, device=x.device, dtype=x.dtype)",
    "return torch.ones(2, device='cuda').to(torch.float16)",
    "return y.to(x.device, x.dtype)",
    "return x.device == y.device and x.device.type == 'cuda'",
    "where = x.device; return y.to(where) + torch.ones(2, device=where)",
    "assert x.is_cuda, f'not on {x.device}'; return x",
)
TELL_IT = (
    "return x.device.index",
    "return rows(device=x.device)",
    "return '{device}'.format(device=x.device)",
    "return len(repr(x))",
    "return f'{x}'",
    "return '%s' % x",
    "try: assert 0, x.device\n    except AssertionError as error: return error.args[0].index",
    "y.device = 0; return x.to(y.device)",
    "return torch.nn.parallel.gather([x], 0)",
    "return x.get_device()",
    "return torch.cuda.current_device()",
    "where = x.device; return str(where)",
    "where = x.device; other = where; return other.index",
    "where = x.device; where = 0; return y.to(where)",
    "return FORMAT % x.device",
    "return '{0.device.index}'.format(x)",
    "return getattr(x, 'device').index",
    "return helper(x.device)",
    "return {HELD: 2}.get(x.device)",
    "return x.device == Device('cuda', 0)",
    "return index_of(x)",
    "return gpu_of(x)",
    "return x.to(RANK)",
    "return x.to(y)",
    "return x.to(**OPTIONS)",
    "return x.cuda(0)",
    "return move(x, 0)",
    "return ones(2)",
    "return torch.ones(2, **OPTIONS)",
    "return torch.ones(2, device=SETTINGS.device)",
    "return torch.ones(2, device=RANK).to(x.device)",
    "return torch.ones(2, device=f'cuda:{RANK}')",
    "return torch.ops.prims.device_put(x, 0)",
)


@pytest.mark.parametrize("body", [*PASS_IT_ON, *TELL_IT])
def test_only_code_that_passes_a_device_on_is_the_same_for_each_gpu(tmp_path, body):
    (path := tmp_path / "rules.py").write_text(HEADER + body)
    roots = inventory.of_compile("aot", more={"rule": runpy.run_path(str(path))["rule"]})
    (reading,) = roots.readings_of("rule")
    reading.enter_all()
    assert reading.may_know_the_gpu() == (body in TELL_IT)
