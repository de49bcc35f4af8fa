"""Changes that torch's own key may not see. Each must miss, although few change the result."""

_OP = """
@torch.library.custom_op('cases::op', mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor: return x.clone()
op.register_fake(torch.empty_like)
"""
_LIBRARY = "library = torch.library.Library('cases', 'FRAGMENT')\n"
_DEFINED = _LIBRARY + "library.define('op(Tensor x) -> Tensor')\n"
_KERNELS = """
library.impl('op', lambda x: x.clone(), 'CPU')
torch.library.register_fake('cases::op', torch.empty_like, lib=library)
"""
_EDITED = "g * <<2|3>>"

_RULES = {
    "backward": _OP + f"op.register_autograd(lambda _, g: {_EDITED})",
    "callee": _OP + f"def helper(g): return {_EDITED}\nop.register_autograd(lambda _, g: helper(g))",
    "global value": _OP + "GAIN = {'n': <<2|3>>}\nop.register_autograd(lambda _, g: g * GAIN['n'])",
    "setup_context": _OP + "def setup(ctx, inputs, output): ctx.gain = <<2|3>>\nop.register_autograd(lambda ctx, g: g * ctx.gain, setup_context=setup)",
    "op only in the backward": _OP + _LIBRARY + f"library.define('inner(Tensor x) -> Tensor')\nlibrary.impl('inner', lambda g: {_EDITED})\nop.register_autograd(lambda _, g: torch.ops.cases.inner(g))",
    "fake rule": _OP.replace("x.clone()", "x<<|.t()>>.clone()").replace("torch.empty_like", "lambda x: x<<|.t()>>.clone()") + "op.register_autograd(lambda _, g: g<<|.t()>> * 2)",
    "library's backward": _DEFINED + _KERNELS + f"torch.library.register_autograd('cases::op', lambda _, g: {_EDITED}, lib=library)",
    "autograd function": _DEFINED + _KERNELS + f"""
class Function(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        with torch._C._AutoDispatchBelowAutograd(): return torch.ops.cases.op(x)
    backward = staticmethod(lambda _, g: {_EDITED})
library.impl('op', Function.apply, 'Autograd')""",
    "composite": _DEFINED + f"library.impl('op', lambda g: {_EDITED})",
    "tags": _LIBRARY + "library.define('op(Tensor x) -> Tensor', tags=[torch.Tag.<<needs_exact_strides|flexible_layout>>])" + _KERNELS + "torch.library.register_autograd('cases::op', lambda _, g: g * 2, lib=library)",
}  # fmt: skip

_STATES = {
    "default dtype": "torch.set_default_dtype(torch.float64)",
    "threads": "torch.set_num_threads(7)",
    "attention backends": "torch.backends.cuda.enable_flash_sdp(False)",
    "oneDNN": "torch._C._set_mkldnn_enabled(False)",
    "cuDNN": "torch._C._set_cudnn_enabled(False)",
    "convolution precision": "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "autocast dtype": "torch.set_autocast_dtype('cpu', torch.float16)",
    "Dynamo's config": "torch._dynamo.config.capture_scalar_outputs = True",
    "FX's config": "torch.fx.experimental._config.backed_size_oblivious = True",
    "variable": "os.environ['PYTORCH_SINK_WAITS_LIMIT'] = '3'",
    "custom pass": "torch._functorch.config.joint_custom_pass = lambda graph, inputs: graph",
    "lowering": "torch._inductor.lowering.lowerings[torch.ops.aten.digamma.default] = lambda x: x",
    "decomposition": "torch._inductor.decomposition.decompositions[torch.ops.aten.digamma.default] = lambda x: x",
}  # fmt: skip

PROGRAMS = {
    **{name: f"{rule}\nf = lambda x: torch.ops.cases.op(x)\nrun = gradient" for name, rule in _RULES.items()},
    **{name: f"<<|{change}>>\nf = lambda x: x @ x.T" for name, change in _STATES.items()},
}  # fmt: skip
