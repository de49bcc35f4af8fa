"""One model under each kind of thread-local state: in turn, or on threads that compile at once."""

import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from probe import report
from torch.utils import ThroughputBenchmark

torch.manual_seed(0)
model, x = torch.nn.Linear(16, 16, bias=False), torch.randn(4, 16)
STATES = [
    (False, torch.bfloat16),
    (False, torch.float16),
    (False, None),
    (True, None),
]


@contextlib.contextmanager
def state(grad, autocast):
    # torch can deadlock on its cache of casts, if one thread clears it while another traces.
    casts = torch.autocast("cpu", autocast, enabled=bool(autocast), cache_enabled=False)
    with torch.set_grad_enabled(grad), casts:
        yield


def check(grad_and_autocast, barrier=None):
    with state(*grad_and_autocast):
        if barrier:
            barrier.wait()
        got, expected = compiled(x), model(x)
    assert (got.dtype, got.requires_grad) == (expected.dtype, expected.requires_grad)
    torch.testing.assert_close(got, expected)
    if got.requires_grad:
        got.backward(torch.ones_like(got))


compiled = torch.compile(model)
if sys.argv[1] == "in-turn":
    for modes in STATES:
        check(modes)
else:
    barrier = threading.Barrier(len(STATES))
    with ThreadPoolExecutor(len(STATES)) as pool:
        list(pool.map(lambda modes: check(modes, barrier), STATES))

with state(False, torch.bfloat16):
    compiled(x)
    with torch._dynamo.config.patch(error_on_recompile=True):
        torch._dynamo.config._config["error_on_recompile"].default = True  # For the new threads.
        benchmark = ThroughputBenchmark(compiled)
        benchmark.add_input(x)
        served = benchmark.benchmark(num_calling_threads=10, num_warmup_iters=2, num_iters=100)
report(served=served.num_iters)
