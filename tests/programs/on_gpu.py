"""One case of the GPU suite. Counts tuning benchmarks, and compares with eager."""

import contextlib
import copy
import sys

import torch
import triton
import triton.language as tl
from probe import report
from torch._dynamo.utils import counters

case = sys.argv[1]
device = sys.argv[2] if len(sys.argv) > 2 else "cuda"
torch.manual_seed(0)
x = torch.randn(2048, 1024, device=device)
weight = torch.randn(1024, 1024, device=device) / 32
eager_benchmarks = []


def counting_benchmark(call, quantiles):
    eager_benchmarks.append(1)
    return triton.testing.do_bench(call, quantiles=quantiles)


def add_one_kernel(x_ptr, out_ptr, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets, mask) + 1, mask)


CONFIGS = [triton.Config({"BLOCK": block}) for block in (128, 1024)]
in_graph = triton.autotune(CONFIGS, key=[])(triton.jit(add_one_kernel))
in_eager = triton.autotune(CONFIGS, key=["size"], do_bench=counting_benchmark)(
    triton.jit(add_one_kernel)
)


def add_one(kernel, x):
    out, size = torch.empty_like(x), x.numel()
    kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](x, out, size)
    return out


def pointwise(x):
    return x.sin() * 2 + 1


def reduction(x):
    return x.softmax(1)


def matmul(x):
    return (x @ weight).relu()


def compare(function, expected=None, **options):
    compiled = torch.compile(function, **options)
    for _ in range(3):  # CUDA graphs warm up, record, then replay.
        torch.testing.assert_close(compiled(x), (expected or function)(x), atol=1e-3, rtol=1e-3)


def training():
    layers = [torch.nn.Linear(1024, 256), torch.nn.GELU(), torch.nn.LayerNorm(256)]
    model = torch.nn.Sequential(*layers).to(device)
    reference = copy.deepcopy(model)
    for one in (torch.compile(model), reference):
        one(x).sin().mean().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)


def in_memory_pool():
    # With the graph caches off, the kernel comes from the `kernels` layer.
    pool = torch.cuda.MemPool() if device == "cuda" else None
    with torch.cuda.use_mem_pool(pool) if pool else contextlib.nullcontext():
        compare(pointwise, options={"fx_graph_remote_cache": False})


CASES = {
    "pointwise": lambda: compare(pointwise),
    "reduction": lambda: compare(reduction),
    "matmul": lambda: compare(matmul),
    "training": training,
    "reduce-overhead": lambda: compare(pointwise, mode="reduce-overhead"),
    "max-autotune": lambda: compare(lambda x: matmul(x).softmax(1), mode="max-autotune"),
    "multi_kernel": lambda: compare(reduction, options={"triton.multi_kernel": 1}),
    "user kernel": lambda: compare(lambda x: add_one(in_graph, x) * 2, lambda x: (x + 1) * 2),
    "triton.autotune": lambda: torch.testing.assert_close(add_one(in_eager, x), x + 1),
    "memory pool": in_memory_pool,
}
CASES[case]()
inductor = counters["inductor"]
timed = sum(count for name, count in inductor.items() if name.startswith("benchmarking."))
report(benchmarks=timed + len(eager_benchmarks), calls_traced=counters["stats"]["calls_captured"])
