"""Results of benchmarks that can run without a GPU."""

import importlib.util

import torch
from probe import report
from torch._dynamo.utils import counters
from torch._inductor.codecache import LocalCache

findings = {}

# GEMM templates, as `max-autotune` times them on a CPU. No graph cache, as after an edit.
torch.manual_seed(0)
linear, x = torch.nn.Linear(32, 32).eval(), torch.randn(8, 32)
options = {"max_autotune": True, "fx_graph_cache": False, "freezing": True}
with torch.no_grad(), torch._inductor.config.patch(options):
    torch.testing.assert_close(torch.compile(linear)(x), linear(x), atol=1e-4, rtol=1e-4)
findings["gemm_benchmarks"] = counters["inductor"]["select_algorithm_autotune"]

findings["padding"] = LocalCache().lookup("should pad 8x31")
LocalCache().set_value("should pad 8x31", value=False)

if importlib.util.find_spec("triton"):
    import hand_written
    import triton

    configs = [triton.Config({"BLOCK": n}, pre_hook=lambda _: None) for n in (64, 128, 256)]
    tuner = triton.autotune(configs, key=[])(hand_written.double)
    benchmarks = []

    def benchmark():
        benchmarks.append(1)
        tuner.configs_timings = dict(zip(configs, [[3.0], [1.0], [float("inf")]], strict=True))
        tuner.cache[(1024,)] = configs[1]

    assert tuner.cache_results  # Which is what makes `Autotuner.run` call the next line.
    tuner.check_disk_cache((1024,), configs, benchmark)
    assert tuner.cache[(1024,)] is configs[1]
    findings["triton_benchmarks"] = len(benchmarks)
report(**findings)
