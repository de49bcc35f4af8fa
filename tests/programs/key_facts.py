"""Each case compiles twice: as it is, and with one change that torch's own key may not see.

Reports whether each compile hit. The graphs hold only matrix products, so that no C++ is built.
"""

import contextlib
import itertools
import os
import sys
import types
from unittest import mock

import torch
from probe import report
from torch._dynamo.utils import counters
from torch._inductor import decomposition, lowering
from torch.nn.attention import SDPBackend, sdpa_kernel

CASES = {}
SIZES = itertools.count(2)


def product(x):
    return x @ x


def case(function):
    """A generator that applies the change or not, and yields the function to compile."""
    CASES[function.__name__] = (contextlib.contextmanager(function), next(SIZES))


def state_case(name, change):
    def apply(changed):
        with change() if changed else contextlib.nullcontext():
            yield product

    apply.__name__ = name
    case(apply)


@contextlib.contextmanager
def setting(get, set_, value):
    before = get()
    set_(value)
    try:
        yield
    finally:
        set_(before)


def user_module(source, name="user_code"):
    module = sys.modules[name] = types.ModuleType(name)
    module.torch = torch
    exec(source, vars(module))
    return module


def op_case(name, source, before, after):
    """`source` defines `op`, and has `EDIT` where the two versions differ."""

    def apply(changed):
        edited = source.replace("EDIT", after if changed else before).replace("NAME", name)
        module = user_module(edited)
        op = getattr(torch.ops.demo, name)
        yield lambda x: op(x)
        for library in getattr(module, "libraries", ()):
            library._destroy()

    apply.__name__ = name
    case(apply)


DEFINED = """
@torch.library.custom_op("demo::NAME", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    return x.clone()
op.register_fake(torch.empty_like)
"""
BY_LIBRARY = """
libraries = [library := torch.library.Library("demo", "FRAGMENT")]
library.define("NAME(Tensor x) -> Tensor")
"""
WITH_KERNELS = """
library.impl("NAME", lambda x: x.clone(), "CPU")
torch.library.register_fake("demo::NAME", lambda x: torch.empty_like(x), lib=library)
"""
SQUARE, CUBE = "g @ g", "g @ g @ g"

op_case("backward", DEFINED + "op.register_autograd(lambda _, g: EDIT)", SQUARE, CUBE)
op_case(
    "callee",
    DEFINED + "def helper(g): return EDIT\nop.register_autograd(lambda _, g: helper(g))",
    SQUARE,
    CUBE,
)
op_case(
    "global_value",
    DEFINED + "POWER = {'n': EDIT}\n"
    "op.register_autograd(lambda _, g: g @ g if POWER['n'] == 2 else g @ g @ g)",
    "2",
    "3",
)
op_case(
    "setup_context",
    DEFINED + "def setup(ctx, inputs, output): ctx.square = EDIT\n"
    "op.register_autograd(lambda c, g: g @ g if c.square else g @ g @ g, setup_context=setup)",
    "True",
    "False",
)
op_case(
    "op_only_in_backward",
    DEFINED + BY_LIBRARY.replace("NAME", "inner") + "library.impl('inner', lambda g: EDIT)\n"
    "op.register_autograd(lambda _, g: torch.ops.demo.inner(g))",
    SQUARE,
    CUBE,
)
op_case(
    "fake",
    DEFINED.replace("x.clone()", "EDIT.clone()").replace(
        "torch.empty_like", "lambda x: EDIT.clone()"
    )
    + "op.register_autograd(lambda _, g: g @ g)",
    "x",
    "x.t()",
)
op_case(
    "library_backward",
    BY_LIBRARY
    + WITH_KERNELS
    + "torch.library.register_autograd('demo::NAME', lambda _, g: EDIT, lib=library)",
    SQUARE,
    CUBE,
)
op_case(
    "autograd_function",
    BY_LIBRARY + WITH_KERNELS + "class Function(torch.autograd.Function):\n"
    "    @staticmethod\n"
    "    def forward(_, x):\n"
    "        with torch._C._AutoDispatchBelowAutograd():\n"
    "            return torch.ops.demo.NAME(x)\n"
    "    backward = staticmethod(lambda _, g: EDIT)\n"
    "library.impl('NAME', Function.apply, 'Autograd')",
    SQUARE,
    CUBE,
)
op_case("composite", BY_LIBRARY + "library.impl('NAME', lambda g: EDIT)", SQUARE, CUBE)
op_case(
    "tags",
    BY_LIBRARY.replace('Tensor")', 'Tensor", tags=[torch.Tag.EDIT])')
    + WITH_KERNELS
    + "torch.library.register_autograd('demo::NAME', lambda _, g: g @ g, lib=library)",
    "needs_exact_strides",
    "flexible_layout",
)

C, backends = torch._C, torch.backends
for name, change in {
    "default_dtype": lambda: setting(
        torch.get_default_dtype, torch.set_default_dtype, torch.float64
    ),
    "threads": lambda: setting(torch.get_num_threads, torch.set_num_threads, 7),
    "attention_backends": lambda: sdpa_kernel(SDPBackend.MATH),
    "mkldnn": lambda: setting(C._get_mkldnn_enabled, C._set_mkldnn_enabled, False),
    "cudnn": lambda: setting(C._get_cudnn_enabled, C._set_cudnn_enabled, False),
    "conv_precision": lambda: setting(
        lambda: backends.cudnn.conv.fp32_precision,
        lambda value: setattr(backends.cudnn.conv, "fp32_precision", value),
        "ieee",
    ),
    "autocast_dtype": lambda: torch.autocast("cpu", torch.float16, enabled=False),
    "dynamo_config": lambda: torch._dynamo.config.patch(capture_scalar_outputs=True),
    "fx_config": lambda: torch.fx.experimental._config.patch(backed_size_oblivious=True),
    "variable": lambda: mock.patch.dict(os.environ, PYTORCH_SINK_WAITS_LIMIT="3"),
}.items():
    state_case(name, change)


@case
def custom_pass(changed):
    module = user_module(f"def edit(graph, inputs): return [graph, graph][{int(changed)}]")
    with torch._functorch.config.patch(joint_custom_pass=module.edit):
        yield product


@case
def registered_lowering(changed):
    rule = user_module("def lower(x): return x").lower
    with mock.patch.dict(
        lowering.lowerings, {torch.ops.aten.digamma.default: rule} if changed else {}
    ):
        yield product


@case
def registered_decomposition(changed):
    rules = {torch.ops.aten.digamma.default: user_module("def decompose(x): return x").decompose}
    with mock.patch.dict(decomposition.decompositions, rules if changed else {}):
        yield product


def hits(apply, size, changed):
    torch._dynamo.reset()
    counters.clear()
    with apply(changed) as function:
        results = []
        for variant in (torch.compile(function), function):
            torch.manual_seed(0)
            x, g = (torch.randn(size, size, dtype=torch.float32) for _ in range(2))
            out = variant(x.requires_grad_())
            results.append((out, torch.autograd.grad(out, x, g)))
        torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    return counters["aot_autograd"]["autograd_cache_hit"] == 1


order = (True, False) if sys.argv[1] == "reversed" else (False, True)
report(hits={name: [hits(*CASES[name], changed) for changed in order] for name in CASES})
