"""Edits to what Dynamo runs untraced, or takes for granted. Each may be served or refused."""

PROGRAMS = {
    "autograd.Function's backward": """
class Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x): return x * 2
    @staticmethod
    def backward(ctx, grad): return grad * <<2|5>>
f = lambda x: Op.apply(x).sum()
def run(f): return torch.autograd.grad(f(x := X.clone().requires_grad_()), x)""",
    "hook on a tensor": """
def hook(grad): return grad * <<2|5>>
def f(x):
    x.register_hook(hook)
    return x.sin().sum()
def run(f): return torch.autograd.grad(f(x := X.clone().requires_grad_()), x)""",
    "backward hook of a module": """
n = nn.Linear(4, 4)
<<|n.register_full_backward_hook(lambda m, i, o: (i[0] * 5,))>>
f = lambda x: n(x).sum()
def run(f): return torch.autograd.grad(f(x := X.clone().requires_grad_()), x)""",
    "function under vmap": "def g(x): return x * <<2|3>>\nf = lambda x: torch.vmap(g)(x)",
    "lru_cache": """
K = <<2|3>>
@functools.lru_cache
def k(): return K
f = lambda x: x * k()""",
    "singledispatch": """
@functools.singledispatch
def k(v): return 2
<<|k.register(int, lambda v: 3)>>
f = lambda x: x * k(1)""",
    "super()": """
class B:
    def k(self): return <<2|3>>
class C(B):
    def k(self): return super().k()
c = C()
f = lambda x: x * c.k()""",
    "descriptor": """
class D:
    def __init__(self, k): self.k = k
    def __get__(self, *_): return self.k
class C: k = D(<<2|3>>)
c = C()
f = lambda x: x * c.k""",
    "module's __getattr__": """
import lib
f = lambda x: x * lib.k
# file lib
K = <<2|3>>
def __getattr__(name):
    if name == 'k': return K
    raise AttributeError(name)""",
    "registered with an ABC": """
class C: pass
c = C()
<<|collections.abc.Sized.register(C)>>
f = lambda x: x * (3 if isinstance(c, collections.abc.Sized) else 2)""",
    "global of __instancecheck__": """
K = <<False|True>>
class M(type):
    def __instancecheck__(cls, _): return K
class C(metaclass=M): pass
o = types.SimpleNamespace()
f = lambda x: x * (3 if isinstance(o, C) else 2)""",
    "field that __str__ reads": """
class C:
    def __str__(self): return self.s
c = C(); c.s = '<<ab|abc>>'
f = lambda x: x * len(str(c))""",
    "field that __eq__ reads": """
@dataclasses.dataclass(frozen=True)
class C:
    s: int
c, D = C(<<1|2>>), {C(1): 3}
f = lambda x: x * D.get(c, 2)""",
    "signature": "import inspect\ndef g(a, b<<|, c>>): pass\nf = lambda x: x * len(inspect.signature(g).parameters)",
    "annotation": "def g(a: <<int|str>>): pass\nf = lambda x: x * (2 if g.__annotations__['a'] is int else 3)",
    "docstring": "class C: '<<ab|abc>>'\nf = lambda x: x * len(C.__doc__)",
    "enum's _missing_": """
K = '<<A|B>>'
class E(enum.Enum):
    A = 2
    B = 3
    @classmethod
    def _missing_(cls, _): return cls[K]
f = lambda x: x * E(9).value""",
    "context variable": "V = contextvars.ContextVar('v', default=<<2|3>>)\nf = lambda x: x * V.get()",
    "numpy array": "import numpy as np\nA = np.array([<<2|3>>.0])\nf = lambda x: x * torch.from_numpy(A)",
    "tensor's new attribute": "W = torch.ones(1)\n<<|W.k = 3>>\nf = lambda x: x * getattr(W, 'k', 2)",
    "overlapping inputs": """
def f(x, y): return x.add_(1) + y
def run(f):
    x = X.clone()
    return f(x[:2], <<X[1:]|x[1:]>>)""",
    "overlap moved": """
def f(x, y): return x.add_(1) + y
def run(f):
    x = torch.arange(8.0)
    return f(x[:4], x[<<4:|2:6>>])""",
    "size of the base of overlapping inputs": """
def f(x, y): return x.add_(1) + y
def run(f):
    x = torch.arange(<<8|12>>.0)
    return f(x[:4], x[2:6]) + len(x)""",
    "shape of the base of interleaved inputs": """
def f(x, y): return x.add_(1) + y
def run(f):
    x = torch.ones(<<(4, 2)|(8,)>>)
    return f(x.view(4, 2)[:, 0], x.view(4, 2)[:, 1]) + x.dim()""",
    "inference mode": "f = lambda x: x.sin() + torch.is_inference_mode_enabled()\ndef run(f):\n    with torch.inference_mode(<<True|False>>), torch.no_grad(): return f(X)",
    "torch function mode": """
class Mode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, g, _, a=(), k=None): return (torch.<<cos|tanh>> if g is torch.sin else g)(*a, **k or {})
f = lambda x: torch.sin(x)
def run(f):
    with Mode(): return f(X)""",
    "parametrization": """
class P(nn.Module):
    def forward(self, w): return w * <<2|3>>
n = nn.Linear(4, 4).requires_grad_(False)
nn.utils.parametrize.register_parametrization(n, 'weight', P())
f = lambda x: n(x)""",
    "pytree node": """
class C: pass
<<|torch.utils._pytree.register_pytree_node(C, lambda c: ([1, 1], None), lambda *_: C())>>
c = C()
f = lambda x: x * (1 + len(torch.utils._pytree.tree_leaves(c)))""",
    "missing global": """
<<|K = 3>>
def f(x):
    try: return x * K
    except NameError: return x * 2""",
    "patched math": "<<|math.sqrt = lambda v: 3>>\nf = lambda x: x * math.sqrt(4)",
    "custom op's fake": """
@torch.library.custom_op('e::g', mutates_args=())
def g(x: torch.Tensor) -> torch.Tensor: return x[:<<1|2>>].clone()
g.register_fake(lambda x: x[:<<1|2>>].clone())
f = lambda x: x * (2 + g(x).shape[0])""",
    "composite op": "L = torch.library.Library('e', 'DEF'); L.define('g(Tensor x) -> Tensor')\nL.impl('g', lambda x: x * <<2|3>>, 'CompositeImplicitAutograd')\nf = lambda x: torch.ops.e.g(x)",
    "class as a key": """
class C: pass
R = {<<|C: 3>>}
c = C()
f = lambda x: x * R.get(type(c), 2)""",
    "object in a set": """
class C: pass
c, d = C(), C()
R = {<<d|c>>}
f = lambda x: x * (3 if c in R else 2)""",
    "str of a module": "n = nn.Dropout(<<0.5|0.25>>)\nf = lambda x: x * len(str(n))",
    "global that __repr__ reads, in an f-string": """
K = '<<ab|abc>>'
class C:
    def __repr__(self): return K
c = C()
f = lambda x: x * len(f'{c!s}')""",
    "global that an enum's method reads": """
K = <<2|3>>
class E(enum.Enum):
    A = 1
    def k(self): return K
    def __str__(self): return 'a' * K
f = lambda x: x * len(str(E.A))""",
    "global that an enum's __eq__ reads": """
K = <<True|False>>
class E(enum.Enum):
    A, B = 1, 2
    def __eq__(self, _): return K
    def __hash__(self): return 1
f = lambda x: x * (2 if E.A == E.B else 3)""",
    "global that a metaclass's __len__ reads": """
K = <<2|3>>
class M(type):
    def __len__(cls): return K
class C(metaclass=M): pass
f = lambda x: x * len(C)""",
    "hasattr through __getattr__": """
K = <<False|True>>
class C:
    def __getattr__(self, n):
        if K and n == 'k': return 1
        raise AttributeError(n)
c = C()
f = lambda x: x * (3 if hasattr(c, 'k') else 2)""",
    "hasattr of a lazy module": """
import lib
f = lambda x: x * (3 if hasattr(lib, 'k') else 2)
# file lib
K = <<False|True>>
def __getattr__(n):
    if K and n == 'k': return 1
    raise AttributeError(n)""",
    "hasattr with a computed name": """
import lib
N = 1
f = lambda x: x * (3 if hasattr(lib, f'k{N}') else 2)
# file lib
<<|k1 = 1>>""",
    "hasattr of a submodule": """
import lib
f = lambda x: x * (3 if hasattr(lib, 'json') else 2)
# file lib
<<|import json>>""",
    "attribute missing from a module": """
import lib
def f(x):
    try: return x * lib.K
    except AttributeError: return x * 2
# file lib
<<|K = 3>>""",
    "interpreter limit": "sys.set_int_max_str_digits(<<2000|3000>>)\nf = lambda x: x * sys.get_int_max_str_digits()",
    "bound method of a dict": "g = {'k': <<2|3>>}.get\nf = lambda x: x * g('k')",
    "nested compile": "K = <<2|3>>\ng = torch.compile(lambda x: x * K)\nf = lambda x: g(x) + 1",
}

_TWO_ORDERS = "A, B = X, X.cos()\ndef run(f): return f(<<{'p': A, 'q': B}|{'q': B, 'p': A}>>)\n"
_ROWS = "ALL = torch.arange(24.).reshape(6, 4).clone()\n"

# Each of these must be served as it was, and must miss once it is edited.
CHECKED = {
    "order of an unpacked dict": _TWO_ORDERS + "f = lambda d: torch.stack([*{**d}.values()])",
    "order of a copied dict": _TWO_ORDERS + "f = lambda d: torch.stack([*d.copy().values()])",
    "order of keywords": _TWO_ORDERS
    + "def g(**named): return torch.stack([*named.values()])\nf = lambda d: g(**d)",
    "order of a module's keywords": """
class Inner(nn.Module):
    def forward(self, **named): return torch.stack([*named.values()])
class Outer(nn.Module):
    def __init__(self): super().__init__(); self.inner = Inner()
    def forward(self, **named): return self.inner(**named) + 1
f, A, B = Outer(), X, X.cos()
def run(f): return f(<<p=A, q=B|q=B, p=A>>)""",
    "order of merged settings": """
STAGES = <<{'add': 3, 'mul': 2}|{'mul': 2, 'add': 3}>>
def f(x):
    for how, k in {**STAGES}.items(): x = getattr(x, how)(k)
    return x""",
    "order of an update": """
STAGES = <<{'add': 3, 'mul': 2}|{'mul': 2, 'add': 3}>>
def f(x):
    merged = {}
    merged.update(STAGES)
    for how, k in merged.items(): x = getattr(x, how)(k)
    return x""",
    "order of a dict with a class's key": """
STAGES = {'__module__': 0, '__spec__': 0, **<<{'add': 3, 'mul': 2}|{'mul': 2, 'add': 3}>>}
def f(x):
    for how, k in {**STAGES}.items(): x = getattr(x, how)(k) if k else x
    return x""",
    "default in a signature": "S = inspect.signature(lambda k=<<2|3>>: 0)\nf = lambda x: x + S.parameters['k'].default",
    "default in kept parameters": "P = inspect.signature(lambda k=<<2|3>>: 0).parameters\nf = lambda x: x + P['k'].default",
    "bound signature": "S = inspect.signature(lambda <<p, q|q, p>>: 0)\nf = lambda x: x + S.bind(4, 7).arguments['q']",
    "names in a signature": "S = inspect.signature(lambda p<<|, bias=0>>: 0)\nf = lambda x: x.cos() + ('bias' in S.parameters)",
    "signature in a module": """
class N(nn.Module):
    def __init__(self): super().__init__(); self.takes = inspect.signature(lambda p<<|, gain=1>>: 0)
    def forward(self, x): return x.cos() + sum(k for name, k in [('gain', 3)] if name in self.takes.parameters)
f = N()""",
    "annotation": "def g(p: <<2|3>>): pass\nf = lambda x: x + g.__annotations__['p']",
    "annotation from a global": "K = <<2|3>>\ndef g(p: K): pass\nf = lambda x: x + g.__annotations__['p']",
    "annotation from a call": "def k(): return <<2|3>>\nclass C: p: k()\nf = lambda x: x + C.__annotations__['p']",
    "annotation in a signature": "def g(p: <<2|3>>): pass\nf = lambda x: x + inspect.signature(g).parameters['p'].annotation",
    "annotation beside an undefined one": """
if sys.version_info < (3, 14): Undefined = None
def g(p: <<2|3>>): pass
class N(nn.Module):
    gain: Undefined = 2
    def forward(self, x: Undefined): return x * self.gain + g.__annotations__['p']
f = N()""",
    "global of the standard library": """
import colorsys
colorsys.ONE_THIRD = <<0.25|0.125>>
f = lambda x: x + colorsys.hls_to_rgb(0.2, 0.5, 0.5)[2]""",
    "constant in builtins": "import builtins\nbuiltins.GAIN = <<2|3>>\nf = lambda x: x * GAIN",
    "whether it is a view": _ROWS
    + "f = lambda x: x.cos() + (x._base is None)\ndef run(f): return f(ALL<<|[:]>>)",
    "shape of its base": _ROWS
    + "f = lambda x: x + x._base.numel()\ndef run(f): return f(ALL[:<<4|5>>].clone()[:2])",
    "offset in its storage": _ROWS
    + "f = lambda x: x.as_strided([2], [1]).cos()\ndef run(f): return f(ALL[<<0:2|2:4>>])",
    "size of its storage": _ROWS
    + "f = lambda x: x + x.untyped_storage().size()\ndef run(f): return f(ALL[:<<4|5>>].clone()[:2])",
    "rank": "join(<<0|1>>, 2)\nf = lambda x: x.cos() + torch.distributed.get_rank()",
    "world size": "join(0, <<2|4>>)\nf = lambda x: x + torch.distributed.get_world_size()",
}
