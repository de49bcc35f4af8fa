"""Compiles the named functions, and reports what was imported. It must not run in a fork."""

import builtins
import sys

import torch
from probe import report

import cachekit

HEAVY = ("torch._inductor.compile_fx", "torch._inductor.ir", "torch._functorch.partitioners")
FUNCTIONS = {
    "plain": lambda x, w: (x @ w).sin(),
    "new": lambda x, w: x @ w @ w,
    # Its generated code calls a kernel that only Inductor's lowerings define.
    "special": lambda x, w: x @ w + w @ x,
}


def imported():
    return [name for name in HEAVY if name in sys.modules]


usual_import, after = builtins.__import__, {}
for name in sys.argv[1:]:
    if name == "disable":
        cachekit.disable()
    else:
        x, w = torch.randn(4, 4), torch.randn(4, 4, requires_grad=name == "plain")
        function = FUNCTIONS[name]
        got, expected = torch.compile(function)(x, w), function(x, w)
        torch.testing.assert_close(got, expected)
        if w.requires_grad:
            torch.testing.assert_close(*(torch.autograd.grad(y.sum(), w) for y in (got, expected)))
    after[name] = [imported(), torch._dynamo.utils.counters["stats"]["calls_captured"]]
    assert builtins.__import__ is usual_import

# A stock `torch.compile` has imported these.
assert torch._inductor.metrics.generated_kernel_count >= 0
assert torch._inductor.debug.DebugContext.__name__ == "DebugContext"
assert not hasattr(torch._inductor, "no_such_module")
report(after=after, has_our_getattr="__getattr__" in vars(torch._inductor))
