"""Small forms of what real stacks do. Each is served, and its edit changes the result."""

_FUNCTION = """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): ctx.save_for_backward(x); return x.sin() * {}
    @staticmethod
    def backward(ctx, g): return g * ctx.saved_tensors[0] * {}
f = lambda x: Scale.apply(x).cos()
run = gradient"""
_SUBCLASS = """
class Scaled(torch.Tensor):
    def __new__(cls, inner, by): return torch.Tensor._make_wrapper_subclass(cls, inner.shape)
    def __init__(self, inner, by): self.inner, self.by = inner, by
    def __repr__(self): return 'Scaled'
    def __tensor_flatten__(self): return ['inner'], self.by
    @staticmethod
    def __tensor_unflatten__(inner, by, size, stride): return Scaled(inner['inner'], by)
    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return op(*[a.inner * a.by + {} if isinstance(a, cls) else a for a in args])
f = lambda x, w: x * w
def run(f): return f(X, Scaled(X.cos(), {}))"""
_OPTIMIZER = """
def f(optimizer): optimizer.step()
def run(f):
    weights = [nn.Parameter(X.clone()), nn.Parameter(X.cos())]
    optimizer = {}
    for _ in range(2):
        for weight in {}: weight.grad = weight.detach().sin()
        f(optimizer)
    return weights, [state['step'] for state in optimizer.state.values()]"""
_DTENSOR = """
from torch.distributed.tensor import DTensor, Replicate, Shard
join({}, 2)
mesh = torch.distributed.init_device_mesh('cpu', (2,))
def placed(tensor, how): return DTensor.from_local(tensor, mesh, [how], run_check=False)
f = lambda a, b: a * b
def run(f): return f(placed(torch.ones(2, 2), Shard({})), placed({}, Replicate())).to_local()"""

PROGRAMS = {
    "a Function's forward": _FUNCTION.format("<<2|3>>", 2),
    "a Function's backward": _FUNCTION.format(2, "<<2|3>>"),
    "a subclass's dispatch": _SUBCLASS.format("<<1|2>>", 2),
    "a subclass's metadata": _SUBCLASS.format(1, "<<2|3>>"),
    "an optimizer's setting": _OPTIMIZER.format(
        "torch.optim.Adam(weights, 0.1, maximize=<<False|True>>)", "weights"
    ),
    "which weights have gradients": _OPTIMIZER.format(
        "torch.optim.Adagrad(weights, 0.1)", "weights[<<:1|1:>>]"
    ),
    "a DTensor's rank": _DTENSOR.format("<<0|1>>", 0, "torch.arange(8.).reshape(4, 2)"),
    "a DTensor's placement": _DTENSOR.format(
        1, "<<0|1>>", "torch.arange(8.).reshape(<<4, 2|2, 4>>)"
    ),
    "which tensor has a fixed address": """
A, B = X + 1, X + 2
for tensor in (A, B): torch._dynamo.mark_static_address(tensor, guard=True)
P, Q = <<A, B|A, A>>
f = lambda x: x * P - Q""",
    "the shape of a tensor with a fixed address": """
W = torch.ones(<<4|1>>)
torch._dynamo.mark_static_address(W, guard=True)
f = lambda x: x * W * len(W)""",
    "where shared inputs lie": """
def f(a, b): return a.sin() + b
def run(f): return f(X[0], X[<<1|0>>])""",
    "a set of strings": "OK = {'a', 'b', 'c', <<'d'|'e'>>}\ndef g(x, **kw): return x * len(OK & set(kw))\nf = lambda x: g(x, a=1, d=2)",
    "a size with two bounds": """
OPTIONS = {'dynamic': True}
def f(x): return x * 2 if len(x) <= 8 else x * 3
def run(f): return f(torch.ones(<<5|9>>))""",
    "a size that is made static": """
OPTIONS = {'dynamic': True}
def f(x):
    torch._dynamo.mark_static(x, 0)
    return x * len(x)
def run(f): return f(torch.ones(<<5|9>>)).mean()""",
    "a named tuple that is made": "P = collections.namedtuple('P', '<<a b|b a>>')\nf = lambda x: P.__new__(P, x, x * 2).a + 1",
    "an enum with a hash of its own": """
class E(str, enum.Enum):
    A = '<<ab|abc>>'
    def __hash__(self): return hash(self.value.lower())
f = lambda x: x * len(E.A.value)""",
}
