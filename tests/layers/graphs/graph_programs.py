"""Edits that torch's graph keys do not see. Each names the layer that serves it while unedited."""

_SCALED = "\nf = using_backward(lambda _, g: g * {})\nrun = gradient"
_PASS = """
from torch._inductor.custom_graph_pass import CustomGraphPass
class Pass(CustomGraphPass):
    def uuid(self): return 'the same'
    def __call__(self, graph):
        for node in graph.find_nodes(op='call_function', target=torch.ops.aten.add.Tensor):
            node.update_arg(1, {})
torch._inductor.config.{} = Pass()
f = lambda x: x + 100
expected = lambda x: x + {}
"""
_MESH = """
from torch.distributed.tensor import DTensor, Replicate, Shard
mesh = torch.distributed.init_device_mesh('cpu', (2,))
rows = DTensor.from_local(torch.ones(2), mesh, [Shard(0)], run_check=False)
factors = DTensor.from_local(torch.arange(4.), mesh, [Replicate()], run_check=False)
"""
_SHARDED_OP = """
@torch.library.custom_op('cases::double', mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor: return x * 2
double.register_fake(torch.empty_like)
from torch.distributed.tensor.experimental import register_sharding
@register_sharding(torch.ops.cases.double.default)
def rule(x): return [([<<Shard(0)|Replicate()>>], [<<Shard(0)|Replicate()>>])]
f = lambda a: double(a)
def run(f): return f(factors).to_local()
"""
_LAYERS = (
    "n = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.Linear(4, 4))\nf = lambda x: n(x).sum()\n"
)
_WITH_CODE = "torch._inductor.config.fallback_by_default = False\n"


def with_pass(number, stage="post_grad_custom_post_pass"):
    """A pass whose `uuid` never changes, and which puts `number` into the graph."""
    return _PASS.format(number, stage, number)


CONDITIONS = {
    "returned float": ("fx", "OPTIONS = {'dynamic': True}\nf = lambda x, k: (x + k, k / 4)\ndef run(f): return f(X, <<2.0|3.0>>)"),
    "returned float, once it has changed": ("fx", "f = lambda x, k: (x + k, k / 4)\ndef run(f): return [f(X, k) for k in (0.5, <<2.0|3.0>>)]"),
    "float across a graph break": ("fx", """
def f(x, k):
    k = k / 2
    x = x * k
    torch._dynamo.graph_break()
    return x - k
def run(f): return [f(X, k) for k in (0.2, <<1.0|3.0>>)]"""),
    "float as eps": ("fx", "f = lambda x, k: F.layer_norm(x * k, [4], eps=k / 2)\ndef run(f): return [f(X, k) for k in (0.5, <<0.1|7.0>>)]"),
    "float as a bound": ("fx", "f = lambda x, k: F.hardtanh(x * k, -9.0, k)\ndef run(f): return [f(X, k) for k in (0.5, <<1.0|3.0>>)]"),
    "decaying attribute": ("fx", """
class N(nn.Module):
    def forward(self, x):
        self.heat *= 0.5
        return x * self.heat
f = N()
def run(compiled):
    f.heat = <<4.0|6.0>>
    return [compiled(X) for _ in range(3)], f.heat"""),
    "float that stays a tensor": ("aot", "OPTIONS = {'dynamic': True}\nf = lambda x, k: x * k\ndef run(f): return f(X, <<2.0|3.0>>)"),
    "frozen 0-d parameter": ("fx", """
torch._inductor.config.freezing = True
torch.set_grad_enabled(False)
f = nn.Module().eval()
f.gain = nn.Parameter(torch.tensor(<<0.5|1.5>>))
f.forward = lambda x: x * f.gain.tanh()"""),
    "retain_graph": ("aot", _WITH_CODE + _LAYERS + """
def run(f):
    n.zero_grad()
    loss = f(X)
    <<|loss.backward(retain_graph=True)>>
    loss.backward()
    return n[0].weight.grad"""),
    "another program's size guard": ("aot", """
def f(x):
    <<assert x.shape[0] < 20|>>
    return x.tanh()
def run(f):
    x = torch.ones(<<9|10>>, 2)
    torch._dynamo.mark_dynamic(x, 0<<|, min=3, max=50>>)
    return f(x)"""),
    "offset under as_strided": ("aot", "ALL = torch.arange(12.)\nf = lambda x: (x.as_strided([2], [2]) + 0).cos()\ndef run(f): return f(ALL[<<2:6|4:8>>])"),
}  # fmt: skip

RULES = {
    "ordinary rule": ("aot", _SCALED.format("<<2|3>>")),
    "list in a Namespace": ("aot", "options = argparse.Namespace(gains=[1, <<2|3>>])" + _SCALED.format("options.gains[1]")),
    "dtype in a Namespace": ("aot", "options = argparse.Namespace(kind=torch.<<half|double>>)" + _SCALED.format("torch.finfo(options.kind).bits")),
    "ChainMap": ("aot", "options = collections.ChainMap({}, {'gain': <<2|3>>})" + _SCALED.format("options['gain']")),
    "attribute of a dict": ("aot", "class Options(dict): pass\noptions = Options()\noptions.gain = <<2|3>>" + _SCALED.format("options.gain")),
    "singledispatch": ("fx", "gain = functools.singledispatch(lambda _: <<2|3>>)" + _SCALED.format("gain(g)")),
    "variable through a helper": ("aot", "os.environ['GAIN'] = '<<2|3>>'\nread = lambda name: int(os.environ[name])" + _SCALED.format("read('GAIN')")),
    "module's __getattr__": ("fx", "import knobs" + _SCALED.format("knobs.GAIN") + "\n# file knobs\ndef __getattr__(name):\n    if name == 'GAIN': return <<2|3>>\n    raise AttributeError(name)"),
    "module in a registry": ("fx", "import knobs\nKINDS = [knobs]" + _SCALED.format("KINDS[0].GAIN") + "\n# file knobs\nGAIN = <<2|3>>"),
    "version of a package": ("aot", "import knobs" + _SCALED.format("int(knobs.__version__)") + "\n# file knobs\n__version__ = '<<2|3>>'"),
    "file": ("fx", "open('gain', 'w').write('<<2|3>>')" + _SCALED.format("int(open('gain').read())")),
    "op in a namespace of torch": ("aot", "f = using_backward(lambda _, g: g * <<2|3>>, 'quantization::straight')\nrun = gradient"),
    "autocast as a decorator": ("aot", "f = using_backward(torch.autocast('cpu', torch.<<float16|bfloat16>>)(lambda _, g: ((g / 3) @ g.T @ g).float()))\nrun = gradient"),
    "override of an ATen kernel": ("aot", "library = torch.library.Library('aten', 'IMPL')\nlibrary.impl('mish', lambda x: x + <<2|3>>, 'AutogradCPU')\nf = lambda x: F.mish(x)"),
    "untraced call in a checkpoint": ("aot", """
from torch.utils.checkpoint import checkpoint
@torch.compiler.allow_in_graph
def helper(x): return x.sin() * <<2|3>>
f = lambda x: checkpoint(lambda y: helper(y * 2), x, use_reentrant=False)
run = gradient"""),
    "nested subclass": ("aot", """
class Box(torch.Tensor):
    def __new__(cls, held): return torch.Tensor._make_wrapper_subclass(cls, held.shape)
    def __init__(self, held): self.held = held
    def __repr__(self): return 'Box'
    def __tensor_flatten__(self): return ['held'], None
    @classmethod
    def __tensor_unflatten__(cls, parts, *_): return cls(parts['held'])
    @classmethod
    def __torch_dispatch__(cls, op, _, args, kwargs=None):
        result = op(args[0].held, *args[1:], **(kwargs or {}))
        return cls.leave(result) if op is torch.ops.aten.cos.default else cls(result)
class Outer(Box): leave = staticmethod(lambda x: x)
class Inner(Box): leave = staticmethod(lambda x: x * <<2|3>>)
f = lambda x: x.cos()
def run(f): return f(Outer(Inner(X)))"""),
    "lowering under functools.wraps": ("aot", _WITH_CODE + """
from torch._inductor.lowering import lowerings
aten = torch.ops.aten
lowerings[aten.erf.default] = functools.wraps(lowerings[aten.erf.default])(lambda x: lowerings[aten.<<abs|neg>>.default](x))
f, expected = lambda x: x.erf(), torch.<<abs|neg>>"""),
    "lowering that reads a file": (None, _WITH_CODE + """
from torch._inductor.lowering import lowerings
open('choice', 'w').write('<<abs|neg>>')
lowerings[torch.ops.aten.erf.default] = lambda x: lowerings[getattr(torch.ops.aten, open('choice').read()).default](x)
f, expected = lambda x: x.erf(), torch.<<abs|neg>>"""),
    "decomposition that reads a file": ("fx", _WITH_CODE + """
from torch._inductor.decomposition import decompositions, fast_random_decomps
open('choice', 'w').write('<<abs|neg>>')
decompositions[torch.ops.aten.erf.default] = lambda x: getattr(x, open('choice').read())()
fast_random_decomps.cache_clear()
f, expected = lambda x: x.erf(), torch.<<abs|neg>>"""),
}  # fmt: skip

RANKS = {
    "sharding rule": ("fx", "join(0, 2)" + _MESH + _SHARDED_OP),
    "slice of a DTensor": ("fx", "join(<<0|1>>, 2)" + _MESH + "f = lambda a, b: a * b\ndef run(f): return f(rows, factors).to_local()"),
    "coordinate in a mesh": ("aot", "join(<<0|1>>, 2)" + _MESH + "f = lambda x: x.cos() + mesh.get_coordinate()[0]"),
    "world size in a rule": ("aot", "join(0, <<2|4>>)" + _SCALED.format("torch.distributed.get_world_size()")),
    "rank in a pass": ("aot", "join(<<0|1>>, 2)" + with_pass("torch.distributed.get_rank()")),
    "rank in a joint pass": ("aot", "join(<<0|1>>, 2)" + "\n" + _WITH_CODE + with_pass("torch.distributed.get_rank()", "joint_custom_post_pass")),
    "world size in a pass": ("aot", "join(0, <<2|4>>)" + with_pass("torch.distributed.get_world_size()")),
}  # fmt: skip

# The edit changes the rank, on which these do not depend.
FOR_ALL_RANKS = {
    "plain graph": "join(<<0|1>>, 2)\n" + _LAYERS + "run = gradient",
    "pass that reads the world size": "join(<<0|1>>, 2)" + with_pass("torch.distributed.get_world_size()"),
}  # fmt: skip
