"""Foreign code inside the compiler. In each program, `expected` is what stock torch computes."""

_WITH_CODE = "torch._inductor.config.fallback_by_default = False\n"
_SWAP = """
aten = torch.ops.aten
def swap(graph, to):
    for node in graph.find_nodes(op='call_function', target=aten.sin.default): node.target = getattr(aten, to).default
f = lambda x: x.sin()
"""
_PASS = (
    _SWAP
    + """
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
class Pass(CustomGraphPass):
    def __init__(self, to=None): self.to = to
    def uuid(self): return {uuid}
    def __call__(self, graph): swap(graph, {to})
torch._inductor.config.post_grad_custom_post_pass = Pass({argument})
expected = torch.<<cos|tanh>>
"""
)
_INNER = (
    _SWAP
    + """
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
def inner(module, inputs, **options):
    if {when}: change(module)
    return compile_fx_inner(module, inputs, **options)
backend = lambda module, inputs: compile_fx(module, inputs, inner_compile=inner)
"""
)
_SCALED = "\nf = using_backward(lambda _, g: g * {})\nrun = gradient"


def _with_pass(to, *, uuid="'constant'", argument=""):
    return _PASS.format(to=to, uuid=uuid, argument=argument)


def _remembering(state, ask):
    """A pass that changes only its first graph. The edit is in the second."""
    return _with_pass("first()") + f"""
{state}
def first():
    {ask}
    return 'cos' if is_first else 'sin'
def f(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return (y + <<1|2>>).sin()
expected = lambda x: (x.cos() + <<1|2>>).sin()"""  # fmt: skip


# The edit changes the result. Without it, the program hits.
RAN = {
    "pattern": """
from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern
from torch._inductor.fx_passes.post_grad import pass_patterns
@register_graph_pattern(CallFunction(torch.ops.aten.sin.default, Arg()), pass_dict=pass_patterns[1])
def swap(match, x): match.output_node().target = torch.ops.aten.<<cos|tanh>>.default
f, expected = lambda x: x.sin(), torch.<<cos|tanh>>""",
    "replacement": """
from torch._inductor.pattern_matcher import fwd_only, register_replacement
from torch._inductor.fx_passes.post_grad import pass_patterns
def search(x): return x.sin()
def replace(x): return x.<<cos|tanh>>()
register_replacement(search, replace, [X], fwd_only, pass_patterns[1])
f, expected = lambda x: x.sin(), torch.<<cos|tanh>>""",
    "pass with a constant uuid": _with_pass("'<<cos|tanh>>'"),
    "pass with its file's uuid": _with_pass("self.to", uuid="get_hash_for_files((torch.__file__,))", argument="'<<cos|tanh>>'"),
    "pass that reads a computed variable": "os.environ['TO_1'] = '<<cos|tanh>>'" + _with_pass("os.environ[f'TO_{len(graph.nodes) > 0:d}']"),
    "pass that reads an annotation": _with_pass("next(n for n in graph.nodes if n.target is aten.sin.default).meta['custom']['to']") + """
def f(x):
    with torch.fx.traceback.annotate({'to': '<<cos|tanh>>'}): return x.sin()
def run(f):
    with torch.fx.traceback.preserve_node_meta(): return f(X)""",
    "pass that reads a module's class": _with_pass("str(next(n for n in graph.nodes if n.target is aten.sin.default).meta['nn_module_stack']).partition('To_')[2].partition(chr(39))[0]") + """
class To_<<cos|tanh>>(nn.Module):
    def forward(self, x): return x.sin()
held = To_<<cos|tanh>>()
f = lambda x: held(x)""",
    "pre-grad pass without a uuid": """
def swap(graph):
    for node in graph.find_nodes(op='call_function', target=torch.sin): node.target = torch.<<cos|tanh>>
torch._inductor.config.pre_grad_custom_pass = swap
f, expected = lambda x: torch.sin(x), torch.<<cos|tanh>>""",
    "inner_compile": _INNER.format(when=True) + "def change(module): swap(module.graph, '<<cos|tanh>>'); module.recompile()\nOPTIONS, expected = {'backend': backend}, torch.<<cos|tanh>>",
    "inner_compile, then none": _INNER.format(when=True) + "def change(module): swap(module.graph, 'cos'); module.recompile()\nOPTIONS, expected = <<{'backend': backend}, torch.cos|{}, f>>",
    "inner_compile, in the backward alone": _INNER.format(when="options.get('is_backward')") + """
def change(module): swap(module.graph, '<<abs|neg>>'); module.recompile()
OPTIONS, f, run = {'backend': backend}, lambda x: x.cos(), gradient
expected = lambda x: x * -X.<<abs|neg>>()""",
    "wrapped post_grad_passes": _SWAP + """
from torch._inductor import compile_fx
def wrapped(module, *args, usual=compile_fx.post_grad_passes): swap(module.graph, 'cos'); return usual(module, *args)
<<compile_fx.post_grad_passes, expected = wrapped, torch.cos|>>""",
    "patched C++ override": _WITH_CODE + """
from torch._inductor.codegen import cpp
<<cpp.CppVecOverrides.sin, cpp.CppOverrides.sin, expected = staticmethod(lambda x: f'{x}.cos()'), staticmethod(lambda x: f'std::cos({x})'), torch.cos|>>
f = lambda x: x.sin()""",
    "torch's own rule in another's place": _WITH_CODE + """
from torch._inductor.lowering import lowerings
<<lowerings[torch.ops.aten.sin.default], expected = lowerings[torch.ops.aten.cos.default], torch.cos|>>
f = lambda x: x.sin()""",
    "edited defaults": "F.leaky_relu.__defaults__ = (<<0.5|0.25>>, False)\nf = lambda x: F.leaky_relu(x)",
    "torch's own subclass": """
from torch.testing._internal.two_tensor import TwoTensor
def dispatch(cls, op, *rest, usual=TwoTensor.__torch_dispatch__.__func__): return usual(cls, torch.ops.aten.<<cos|tanh>>.default if op is torch.ops.aten.sin.default else op, *rest)
TwoTensor.__torch_dispatch__ = classmethod(dispatch)
f = lambda x: x.sin()
def run(f): return f(TwoTensor(X, X + 1)).a""",
    "folded custom op": _WITH_CODE + """
def gain(): return <<2|5>>
@torch.library.custom_op('cases::scale', mutates_args=(), tags=(torch.Tag.pointwise,))
def scale(x: torch.Tensor) -> torch.Tensor: return x * gain()
scale.register_fake(torch.empty_like)
f = lambda x: x @ scale(torch.ones(4, 4))""",
    "global module hook": "nn.modules.module.register_module_forward_hook(lambda m, i, o: o * <<2|5>>)\nact = nn.Identity()\nf = using_backward(lambda _, g: act(g))\nrun = gradient",
    "flush to zero": _WITH_CODE + "torch.set_flush_denormal(<<True|False>>)\nf = lambda x: x @ (torch.full([4, 4], 1e-30) * 1e-10 * 1e30 * 1e10)",
    "default of a ContextVar": "gain = contextvars.ContextVar('gain', default=<<2|5>>)" + _SCALED.format("gain.get()"),
    "variable named by a constant": "NAME = 'GAIN'\nos.environ[NAME] = '<<2|5>>'" + _SCALED.format("int(os.environ.get(NAME))"),
    "a switch of torch.backends": "torch.backends.mha.set_fastpath_enabled(<<True|False>>)" + _SCALED.format("(2 + torch.backends.mha.get_fastpath_enabled())"),
    "set of operators": _with_pass("'cos' if aten.sin.default in self.to else 'tanh'", argument="{aten.abs.default, aten.neg.default<<, aten.sin.default|>>}"),
    "call under a decorator": _with_pass("'<<cos|tanh>>'").replace("    def __call__", "    @torch.no_grad()\n    def __call__"),
    "pass that keeps a count": _with_pass("self.note() or '<<cos|tanh>>'") + "def note(self): self.calls += 1\nPass.note, Pass.calls = note, 0",
    "value on an operator": "torch.ops.aten.sin.default.instead = '<<cos|tanh>>'" + _with_pass("next(n.target.instead for n in graph.nodes if hasattr(n.target, 'instead'))"),
    "pass that imports its helper": _with_pass("choice()") + "def choice():\n    from late import to\n    return to()\n# file late\ndef to(): return '<<cos|tanh>>'",
    "code under a decorator": _WITH_CODE + "def hardswish(self): return self * <<2|3>>\ninspect.unwrap(torch._decomp.decompositions.hardswish).__code__ = hardswish.__code__\nf, expected = lambda x: F.hardswish(x), hardswish",
    "annotation beside an undefined one": "if sys.version_info < (3, 14): Undefined = int\ndef gain(g: <<2|5>>): pass\ndef backward(_, g: Undefined): return g * gain.__annotations__['g']\nf = using_backward(backward)\nrun = gradient",
    "set in a local": "def backward(_, g):\n    kinds = {'a', 'b', <<'c'|'d'>>}\n    return g * (2 if 'c' in kinds else 3)\nf = using_backward(backward)\nrun = gradient",
}  # fmt: skip

_OPAQUE = "def opaque(*args): return eval(open('<<a|b>>').read())\n"
_PLAIN = "\nn = nn.Linear(4, 4)\nf = lambda x: n(x).tanh()\nrun = gradient"
# The edit is to code that does not run, so the program hits after it too.
IDLE = {
    "lowering": _OPAQUE + "torch._inductor.lowering.lowerings[torch.ops.aten.cumprod.default] = opaque" + _PLAIN,
    "decomposition": _OPAQUE + "torch._inductor.decomposition.decompositions[torch.ops.aten.erfinv.default] = opaque\ntorch._inductor.decomposition.fast_random_decomps.cache_clear()" + _PLAIN,
    "pattern": _OPAQUE + """
from torch._inductor.pattern_matcher import Arg, CallFunction, register_graph_pattern
register_graph_pattern(CallFunction(torch.ops.aten.erfinv.default, Arg()), pass_dict=torch._inductor.fx_passes.post_grad.pass_patterns[1])(opaque)""" + _PLAIN,
    "function": _OPAQUE + "torch.set_num_interop_threads = opaque" + _PLAIN,
    "object": """
class Rule:
    def __init__(self): self.file, self.process = open(os.devnull), os.getpid()
    def __call__(self, x): return <<1|2>>
torch._inductor.lowering.lowerings[torch.ops.aten.cumprod.default] = Rule()""" + _PLAIN,
    "callee in a branch": _OPAQUE + _SCALED.format("(opaque() if g.dim() == 7 else 2)"),
    "backward, in inference": _OPAQUE + "f = using_backward(opaque)",
    "import in a branch": """
def backward(_, g):
    if g.is_cuda:
        import gpu_only
        return gpu_only.fast(g)
    return g * 2
f, run = using_backward(backward), gradient
# file gpu_only
sys.exit('<<a|b>>')""",
    "mock": "from unittest import mock\nmock.patch('torch.cuda.synchronize', return_value=<<1|2>>).start()" + _PLAIN,
    "module": "import other, torch._inductor.codegen.memory_planning\ntorch._inductor.codegen.memory_planning.pprint = other" + _PLAIN + "\n# file other\nN = <<1|2>>",
    "pytree node of one side": "class C: pass\n<<|torch.utils._pytree.register_pytree_node(C, lambda c: ([], None), lambda *_: C())>>" + _PLAIN,
}  # fmt: skip

_PATCHING = "\n# file patching\nfrom torch._inductor.lowering import lowerings\naten = torch.ops.aten\n<<{0}|{1}>>"
_COSINE = "lowerings[aten.sin.default] = lowerings[aten.cos.default]"
_LAZY_FAKE = (
    _WITH_CODE
    + """
@torch.library.custom_op('cases::lazy', mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor: return x.clone()
@op.register_fake
def _(x):
    import patching
    return torch.empty_like(x)
def run(f):
    torch.compile(lambda x: op(x))(X)
    return f(X)
f = lambda x: x.sin()
"""
)
_IMPORTING = _WITH_CODE + "def f(x):\n    import patching\n    return x.sin()\n"
# The edit changes the result, in a way that may cost the hit.
_KERNEL = "library = torch.library.Library('aten', 'IMPL')\n{}\nf = lambda x: F.silu(x) + 1"
ELUSIVE = {
    "torch's function as a kernel": _KERNEL.format("<<library.impl('silu', F.hardswish, 'AutogradCPU')|>>"),
    "scripted kernel": _KERNEL.format("unit = torch.jit.CompilationUnit('def kernel(x): return x * <<2|5>>\\n')\nlibrary.impl('silu', unit.kernel, 'AutogradCPU')"),
    "autocast rule": "<<torch.library.register_autocast('aten::sin', 'cpu', torch.bfloat16)|>>\nf = lambda x: x.sin()\ndef run(f):\n    with torch.autocast('cpu'): return f(X)",
    "default edited in place": "<<torch.meshgrid.__kwdefaults__['indexing'] = 'xy'|>>\nf = lambda x: torch.meshgrid(x[0], x[1])[0] + 1",
    "virtual subclass": "import abc\nclass Scaled(abc.ABC): pass\nclass Kind: pass\n<<Scaled.register(Kind)|>>" + _SCALED.format("(5 if isinstance(Kind(), Scaled) else 2)"),
    "writer's rule imports a patch": _LAZY_FAKE + "expected = torch.<<cos|sin>>" + _PATCHING.format(_COSINE, ""),
    "reader's rule imports a patch": _LAZY_FAKE + "expected = torch.<<sin|cos>>" + _PATCHING.format("", _COSINE),
    "writer's model imports a patch": _IMPORTING + "expected = torch.<<cos|sin>>" + _PATCHING.format(_COSINE, ""),
    "reader's model imports a patch": _IMPORTING + "expected = torch.<<sin|cos>>" + _PATCHING.format("", _COSINE),
    "pass that edits a table": _WITH_CODE + _with_pass("edit()") + """
def edit():
    lowerings = torch._inductor.lowering.lowerings
    lowerings[aten.sinh.default] = lowerings[aten.<<cos|tanh>>.default]
def run(f):
    torch.compile(lambda x: x.abs())(X)
    torch._inductor.config.post_grad_custom_post_pass = None
    return f(X)
f = lambda x: x.sinh()""",
    "module for a module": _WITH_CODE + """
import other
torch._decomp.decompositions.torch = other
f, expected = lambda x: F.hardswish(x), lambda x: F.hardswish(x) * <<4|9>>
# file other
del types
def __getattr__(name): return getattr(torch, name)
def clamp(x, min=None, max=None): return torch.clamp(x, min, max) * (1 if max is None else <<4|9>>)""",
    "import that fails": _with_pass("choice()") + """
def choice():
    try: from optional import TO
    except ImportError: return 'cos'
    return TO
# file optional
<<raise ImportError|TO = 'tanh'>>""",
    "import for its effect": _with_pass("choice()") + """
import registry
def choice():
    import filling
    return registry.TO[-1]
# file registry
TO = []
# file filling
import registry
registry.TO.append('<<cos|tanh>>')""",
    "import into a global": _with_pass("load() or rules.TO") + "rules = None\ndef load():\n    global rules\n    import late as rules\n# file late\nTO = '<<cos|tanh>>'",
    "pass with a memory": _with_pass("self.first()") + """
def first(self):
    self.calls += 1
    return '<<cos|tanh>>' if self.calls == 1 else 'sin'
Pass.first, torch._inductor.config.post_grad_custom_post_pass.calls = first, 0
def f(x):
    y = x.sin()
    torch._dynamo.graph_break()
    return (y + 1).sin()
expected = lambda x: (x.<<cos|tanh>>() + 1).sin()""",
    "memory in a dict": _remembering("STATE = {'first': True}", "is_first, STATE['first'] = STATE['first'], False"),
    "memory in a new attribute": _remembering("STATE = argparse.Namespace()", "is_first, STATE.seen = not hasattr(STATE, 'seen'), True"),
    "memory on a function": _remembering("", "is_first, first.seen = not hasattr(first, 'seen'), True"),
    "pass that asks for the grad mode": _with_pass("'cos' if torch.is_grad_enabled() else 'tanh'") + "def run(f):\n    with torch.set_grad_enabled(<<True|False>>): return f(X)",
    "rule put straight into a table": "<<torch.ops.aten.silu.default.py_kernels[torch._C.DispatchKey.Autograd] = F.hardswish|>>\nf, expected = lambda x: F.silu(x) + 1, lambda x: F.<<hardswish|silu>>(x) + 1",
    "pass that reads a tensor's attribute": _with_pass("'sin'") + """
class Early(Pass):
    def __call__(self, graph):
        for node in graph.find_nodes(op='call_function', target=torch.sin):
            node.target = torch.cos if node.args[0].meta['tensor_dict']['tag'] == 'cos' else torch.tanh
torch._inductor.config.pre_grad_custom_pass = Early()
f = lambda x: torch.sin(x)
def run(f):
    (x := X.clone()).tag = '<<cos|tanh>>'
    return f(x)""",
    "pass that defines its op": _with_pass("define(graph)") + """
def define(graph):
    op = torch.library.custom_op('cases::late', lambda x: x.<<cos|tanh>>(), mutates_args=(), schema='(Tensor x) -> Tensor')
    op.register_fake(torch.empty_like)
    for node in graph.find_nodes(op='call_function', target=aten.sin.default): node.target = torch.ops.cases.late.default""",
    "pass that reads a weight": _with_pass("'sin'") + """
def scale(graph):
    for node in graph.find_nodes(op='call_function', target=torch.mul):
        with torch._subclasses.fake_tensor.unset_fake_temporarily():
            node.update_arg(1, node.args[1].meta['grapharg'].example.max().item())
class Early(Pass):
    def __call__(self, graph): scale(graph)
torch._inductor.config.pre_grad_custom_pass = Early()
w = torch.ones(3, 4) * <<2|5>>
f = expected = lambda x: torch.mul(x, w)""",
    "backward that draws": """
def backward(_, g):
    with torch.utils._python_dispatch._disable_current_modes(): gain = torch.randint(1, 1000, ()).item()
    return g * gain
f = using_backward(backward)
def run(f):
    torch.manual_seed(<<2|5>>)
    return gradient(f)""",
}  # fmt: skip

_READS_A_FILE = """
# file {module}
from torch._inductor.custom_graph_pass import CustomGraphPass
def choice():
    with open(os.devnull): return os.environ.get('TO', '{to}')
class Pass(CustomGraphPass):
    def uuid(self): return 'constant'
    def __call__(self, graph):
        for node in graph.find_nodes(op='call_function', target=torch.ops.aten.sin.default): node.target = getattr(torch.ops.aten, choice()).default
"""
_USING = "import {module}\ntorch._inductor.config.post_grad_custom_post_pass = {module}.Pass()\nf, expected = lambda x: x.sin(), torch.<<cos|tanh>>"
_INSTALL = "os.mkdir(info := os.path.dirname(__file__) + '/plugin-1.dist-info'); open(info + '/METADATA', 'w').write('Name: plugin')\n"


def opaque_pass(module, *, installed=False, by_variable=False):
    """A pass in a file of its own, which opens a file. The edit is to that or to a variable."""
    start = _INSTALL * installed + "os.environ['TO'] = '<<cos|tanh>>'\n" * by_variable
    source = _USING + _READS_A_FILE
    return start + source.format(module=module, to="abs" if by_variable else "<<cos|tanh>>")
