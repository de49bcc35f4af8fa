"""Results of benchmarks that can run without a GPU."""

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
report(**findings)
