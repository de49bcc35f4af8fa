"""Edits to what Dynamo wraps, looks up, folds or runs without a guard."""

_REGION = """
class Layer(nn.Module):
    def __init__(self, bias): super().__init__(); self.bias = bias
    @torch.compiler.nested_compile_region
    def forward(self, x): return x.sin() if self.bias is None else x + self.bias
f = nn.Sequential(Layer({}), Layer({}))"""

# Each is served as it was, and misses once it is edited.
PROGRAMS = {
    "unbound tensor method in a field": """
class Pool(nn.Module):
    def __init__(self): super().__init__(); self.how = torch.Tensor.<<amax|amin>>
    def forward(self, x): return self.how(x, 0)
f = Pool()""",
    "two functions of numpy with one name": """
import numpy as np
trace = <<np.trace|np.linalg.trace>>
f = lambda x: torch.from_numpy(trace(x.reshape(2, 2, -1).numpy()))""",
    "a field of a subclass of float": """
class Rate(float): pass
RATE = Rate(0.5); RATE.per = <<3|4>>
f = lambda x: x * RATE.per""",
    "unbound tensor method in a list": "STEPS = [torch.Tensor.neg, torch.Tensor.<<exp|sinh>>]\nf = lambda x: STEPS[1](STEPS[0](x))",
    "checkpoint replaced by a function": """
from torch.utils.checkpoint import checkpoint
wrap = <<checkpoint|lambda g, x, **_: g(x) * 2>>
f = lambda x: wrap(torch.cos, x, use_reentrant=False)
run = gradient""",
    "failed lookup of a computed name": """
import lib
KIND = 'gate'
def f(x):
    try: return getattr(lib, KIND + '_fn')(x)
    except AttributeError: return x.tanh()
# file lib
<<|gate_fn = torch.sigmoid>>""",
    "failed lookup of an operator": """
<<|L = torch.library.Library('extra', 'DEF'); L.define('g(Tensor x) -> Tensor'); L.impl('g', torch.cos, 'CompositeImplicitAutograd')>>
f = lambda x: getattr(torch.ops.extra, 'g', torch.sin)(x)""",
    "order of an object's fields": "o = types.SimpleNamespace(<<a=1, b=2|b=2, a=1>>)\nf = lambda x: x * list(vars(o).values())[0]",
    "type of a dataclass's field": """
@dataclasses.dataclass
class C:
    k: <<int|float>> = 1
f = lambda x: x * (2 if dataclasses.fields(C())[0].type is int else 3)""",
    "default of a named tuple": "P = collections.namedtuple('P', 'a b', defaults=[<<2|3>>])\nf = lambda x: x * P(1).b",
    "members of a protocol": """
import typing
@typing.runtime_checkable
class Has(typing.Protocol):
    <<width|depth>>: int
o = types.SimpleNamespace(width=1)
f = lambda x: x * (2 if isinstance(o, Has) else 3)""",
    "members of a protocol with an undefined annotation": """
import typing
if sys.version_info < (3, 14): Undefined = int
@typing.runtime_checkable
class Has(typing.Protocol):
    <<width|depth>>: Undefined
o = types.SimpleNamespace(width=1)
f = lambda x: x * (2 if isinstance(o, Has) else 3)""",
    "field of a format string": "class C: k = '<<ab|abc>>'\nf = lambda x: x * len('{0.k}'.format(C))",
    "method of an enum's mixin": """
WORD = '<<ab|abc>>'
class Shown:
    def __str__(self): return WORD
class E(Shown, enum.Enum): A = 1
f = lambda x: x * len(f'{E.A}')""",
    "mode of a decorator": "g = torch.inference_mode(<<True|False>>)(lambda x: x.sin())\nf = lambda x: g(x) + x\nrun = gradient",
    "depth of autocast": """
def f(x):
    depth = torch.autocast_increment_nesting(); torch.autocast_decrement_nesting()
    return x * depth
def run(f):
    with <<contextlib.nullcontext()|torch.autocast('cpu', enabled=False)>>: return f(X)""",
    "tree_map under another name": """
from torch.utils._pytree import tree_map as each
class Box:
    def __init__(self, x): self.x = x
<<|torch.utils._pytree.register_pytree_node(Box, lambda b: ([b.x], None), lambda xs, _: Box(*xs))>>
f = lambda x: each(lambda it: it * 2 if torch.is_tensor(it) else it, [Box(x + 1)])[0].x""",
    "a region's second use": _REGION.format(2, "<<2|3>>"),
    "a branch in a region's second use": _REGION.format(None, "<<None|1>>"),
    "cause of a graph break in a callee": """
def inner(x):
    if BREAKS: torch._dynamo.graph_break()
    return x + 1
BREAKS = <<True|False>>
outer = lambda x: inner(x) * 2
f = lambda x: outer(x.sin())
def run(f): return f(X), BREAKS""",
    "length of a buffer in a region's second use": """
class Layer(nn.Module):
    def __init__(self, n): super().__init__(); self.table = nn.Buffer(torch.ones(n))
    @torch.compiler.nested_compile_region
    def forward(self, x): return x.sin() * len(self.table)
f = nn.Sequential(Layer(2), Layer(<<2|3>>))""",
    "failed subscript of a generated scope": """
SETTINGS = {}
exec('<<|gain = 3>>', SETTINGS)
def f(x):
    try: return x * SETTINGS['gain']
    except KeyError: return x * 2""",
    "failed subscript of sys.modules": """
<<|import lib>>
def f(x):
    try: sys.modules['lib']
    except KeyError: return x * 2
    return x * 3
# file lib
""",
    "one of two like-named classes as a key": """
A, B = (type('Block', (), {}) for _ in range(2))
GAINS = {<<A|B>>: 3}
def f(x):
    try: return x * GAINS[B]
    except KeyError: return x * 2""",
    "two closures that share a variable": """
def pair(k=1):
    def put(to):
        nonlocal k
        k = to
    return put, lambda: k
put, get = pair()
<<get = pair()[1]|>>
f = lambda x: x * (put(4) or get())""",
    "untraced method in a module named like a library": """
import logging_names
f = lambda x: x * logging_names.Level(9).value
# file logging_names
USUAL = '<<LOW|HIGH>>'
class Level(enum.Enum):
    LOW, HIGH = 2, 3
    _missing_ = classmethod(lambda cls, _: cls[USUAL])""",
    "a property that Dynamo declines is read once": """
class Schedule:
    calls = 0
    @property
    @torch.compiler.disable
    def rate(self): self.calls += 1; return self.calls
f = lambda x, schedule: x.sin() * schedule.rate * <<2|3>>
def run(f): return f(X, Schedule())""",
    "offset that an untraced call reads": """
@torch.compiler.allow_in_graph
def g(x): return x * x.storage_offset()
f = lambda x: g(x)
def run(f): return f(torch.ones(9)[<<:4|2:6>>])""",
    "sizes that are known to be equal": """
OPTIONS = {'dynamic': True}
from torch.fx.experimental.symbolic_shapes import statically_known_true
f = lambda x: x.sum() * (2 if statically_known_true(x.shape[0] == x.shape[1]) else 3)
def run(f): return f(torch.ones(5, <<6|5>>))""",
    "order of numbers that collide in a set": "def f(x):\n    for k in {<<8, 16, 24|24, 16, 8>>}: x = x * 2 + k\n    return x",
    "layout of an optimizer's gradient": """
def f(optimizer): optimizer.step()
def run(f):
    weight = nn.Parameter(X.clone()); weight.grad = <<X.cos()|X.T.sin().contiguous().T>>
    f(torch.optim.SGD([weight], 0.1))
    return weight""",
    "deeply nested calls": """
def down(x, n): return down(x, n - 1) if n else x * <<2|3>>
f = lambda x: down(x, 50)""",
    "substitute_in_graph": """
def g(x): return x * 2
<<|torch.compiler.substitute_in_graph(g)(lambda x: x * 3)>>
f = lambda x: g(x)
expected = lambda x: x * <<2|3>>""",
    "disallow_in_graph": """
<<|torch._dynamo.disallow_in_graph(torch.sub)>>
f = lambda x: torch.sub(x.sin(), 1).cos()
def run(f): return f(X), len(torch._dynamo.utils.counters['graph_break'])""",
    "one of Dynamo's own tables": """
<<|torch._dynamo.variables.torch.constant_fold_functions[torch.get_num_threads] = None>>
f = lambda x: x.sin()
def run(f): return f(X), '<<a|b>>'""",
    "error_on_graph_break": """
@torch._dynamo.error_on_graph_break(<<False|True>>)
def g(x):
    torch._dynamo.graph_break()
    return x * 2
f = lambda x: g(x + 1)
def expected(x):
    <<return (x + 1) * 2|raise torch._dynamo.exc.Unsupported('a break')>>
def run(f):
    try: return f(X)
    except torch._dynamo.exc.Unsupported: return 'raised'""",
    "a warning that is an error": """
import warnings
f = lambda x: F.softmax(x)
def run(f):
    with warnings.catch_warnings():
        warnings.filterwarnings('<<ignore|error>>', 'Implicit dimension')
        try: return f(X)
        except Exception: return 'raised'""",
}

# These are what real code does.
IDIOMS = {
    "unpacked UserDict": "def g(a, b): return a - b\nbatch = collections.UserDict(a=X, b=<<2|3>>)\nf = lambda x: g(**batch) * x",
    "keys of a UserDict": "batch = collections.UserDict(<<a|bb>>=1)\nf = lambda x: x * sum(len(key) for key in batch.keys())",
    "globals of generated code": "scope = {'K': <<2|3>>}\nexec('def g(x): return x * K', scope)\ng = scope['g']\nf = lambda x: g(x)",
    "assume_constant_result": "K = <<2|3>>\n@torch.compiler.assume_constant_result\ndef k(): return K\nf = lambda x: x * k()",
    "a constant result across a break": """
@torch.compiler.assume_constant_result
def k(name): return os.environ[name]
os.environ['K'] = '<<ab|abc>>'
def f(x):
    word = k('K'); x = x + 1
    torch._dynamo.graph_break()
    return x * len(word)""",
    "a constant function is called once": """
numbers = iter(range(<<1|5>>, 9))
@torch.compiler.assume_constant_result
def k(): return next(numbers)
f = lambda x: x * k()
expected = lambda x: x * <<1|5>>""",
    "a constant method under no_grad": """
class Net(nn.Module):
    @torch.compiler.assume_constant_result
    def k(self): return 1 if torch.is_grad_enabled() else K
    def forward(self, x):
        with torch.no_grad(): return x * self.k()
f, K = Net(), <<2|3>>""",
    "a constant function that begins to ask torch": """
FUSED = <<False|True>>
@torch.compiler.assume_constant_result
def fuses(): return FUSED and torch._guards.TracingContext.try_get() is not None
f = lambda x: x * (3 if fuses() else 2)
expected = lambda x: x * <<2|3>>""",
    "a constant function that changes what is read next": """
STATE = {'k': 2}
@torch.compiler.assume_constant_result
def prepare(): STATE['k'] = <<2|3>>; return 1
f = lambda x: x * prepare() * STATE['k']""",
    "a module's dunder in dir": "import lib\nf = lambda x: x * (2 if '__version__' in dir(lib) else 3)\n# file lib\n<<__version__|__author__>> = '1'",
    "the sign of nan": "FILL = float('<<nan|-nan>>')\nf = lambda x: x * math.copysign(2, FILL)",
    "a field of a combination of flags": "class Opt(enum.Flag): A = 1; B = 2\nOpt(3).gain = <<2|3>>\nf = lambda x: x * Opt(3).gain",
    "a date as the key of a new dict": "import datetime\nA, B = datetime.date(2020, 1, 1), datetime.date(2020, 1, <<1|2>>)\nf = lambda x: x * {A: 2}.get(B, 3)",
    "a submodule in dir": "import email.<<errors|mime>>\nf = lambda x: x * (2 if 'mime' in dir(email) else 3)",
    "the truth of a native object": "import datetime\nWAIT = datetime.timedelta(<<0|1>>)\nf = lambda x: x * (2 if WAIT else 3)",
    "one nan or two": "UNSET = float('nan')\nLIMITS = [<<UNSET|float('nan')>>]\nf = lambda x: x * (2 if UNSET in LIMITS else 3)",
    "another value for an enum's member": """
class Act(enum.Enum): GELU = 'gelu'; RELU = 'relu'
Act._value2member_map_['default'] = Act.<<GELU|RELU>>
f = lambda x: x * (2 if Act('default') is Act.GELU else 3)""",
    "a pytree node of the program's": """
import torch.utils._pytree as trees
class Box:
    def __init__(self, x): self.x = x
trees.register_pytree_node(Box, lambda b: ([b.x * <<2|3>>], None), lambda xs, _: Box(*xs))
f = lambda x: trees.tree_map(torch.sin, Box(x)).x""",
    "checkpointing with a list of operators": """
import torch.utils.checkpoint as c
contexts = functools.partial(c.create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
f = lambda x: c.checkpoint(lambda y: (y @ y.T).<<cos|sin>>(), x, use_reentrant=False, context_fn=contexts)
run = gradient""",
    "torch.while_loop": "f = lambda x: torch.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y * <<2|3>>), (torch.tensor(0), x))[1]",
    "a set of an enum's members": "E = enum.Enum('E', 'A B C')\nSOME = {E.A, E.<<B|C>>}\nf = lambda x: x * (2 if E.B in SOME else 3)",
    "a sorted set": "S = {'a', '<<b|bb>>', 'c'}\nf = lambda x: x * len(sorted(S)[1])",
    "allow_in_graph": "K = <<2|3>>\n@torch.compiler.allow_in_graph\ndef g(x): return x * K\nf = lambda x: g(x)",
    "a Function that is allowed in the graph": """
K = <<2|3>>
@torch.compiler.allow_in_graph
class Scale(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, g: g * K)
f = lambda x: Scale.apply(x).sin()
run = gradient""",
    "selective checkpointing": """
import torch.utils.checkpoint as c
RUNS = []
@torch.library.custom_op('cases::slow', mutates_args=())
def slow(x: torch.Tensor) -> torch.Tensor: return x + len(RUNS.append(1) or [])
slow.register_fake(torch.empty_like); slow.register_autograd(lambda _, g: g)
def policy(_, op, *args, **kwargs):
    is_saved = <<True|False>> and op is torch.ops.cases.slow.default
    return c.CheckpointPolicy.MUST_SAVE if is_saved else c.CheckpointPolicy.MUST_RECOMPUTE
contexts = functools.partial(c.create_selective_checkpoint_contexts, policy)
f = lambda x: c.checkpoint(lambda y: slow(y).cos(), x, use_reentrant=False, context_fn=contexts)
def run(f):
    RUNS.clear()
    return gradient(f), len(RUNS)""",
    "guard filter": """
OPTIONS = {'options': {'guard_filter_fn': lambda all: ['extra' not in it.name for it in all]}}
f = lambda x, extra: x * extra['k']
def run(f): return f(X, {'k': <<2|3>>})""",
    "torch.cond": "def g(x): return x * <<2|3>>\nf = lambda x: torch.cond(x.max() > 0, g, torch.sin, (x,))",
    "an operator with an effect": "f = lambda x: torch.linalg.cholesky(x @ x.T + <<1|2>> * torch.eye(3))",
    "sdpa_kernel": """
from torch.nn.attention import SDPBackend, sdpa_kernel
def f(x):
    with sdpa_kernel(SDPBackend.MATH): return F.scaled_dot_product_attention(x, x, x, scale=<<1.|2.>>)""",
    "a graph that computes nothing": "f = lambda x, y: <<x|y>>.contiguous()\ndef run(f): return f(X, X + 1)",
    "a backward that computes nothing": "f = lambda x: x + <<1|2>>\ndef run(f): return gradient(f), f(X.clone().requires_grad_())",
    "a frame with no graph": "K = <<True|False>>\nf = lambda x: x if K else x * 2",
    "a frame that Dynamo gives up on": """
def f(x):
    for k in KS:
        x = x * k
        torch._dynamo.graph_break()
    return x
KS = <<(2, 3)|()>>""",
}

# Each has the reason, and the line of the program that the message must name.
REFUSED = {
    "shuffle": (
        "uncovered_value",
        3,
        "import random\ndef f(x):\n    order = [0, 1, 2]; random.shuffle(order)\n    return x[order]\n"
        "def run(f): random.seed(<<1|5>>); return f(X), random.random()",
    ),
    "random number": (
        "uncovered_value",
        2,
        "import random\nf = lambda x: x * <<2|3>> + random.randint(1, 1)",
    ),
    "arithmetic on an address": (
        "constant_result",
        2,
        "c = nn.Identity()\nf = lambda x: x * <<2|3>> + id(c) % 2",
    ),
    "a hash deep in a list": (
        "constant_result",
        2,
        "def f(x):\n    pairs = [(hash(c), c) for c in 'ab']; pairs.sort()\n    return x * <<2|3>>",
    ),
    "a constant function that asks torch": (
        "constant_result",
        3,
        "@torch.compiler.assume_constant_result\ndef k(): return torch.backends.cuda.flash_sdp_enabled()\n"
        "f = lambda x: x * <<2|3>> + k()",
    ),
    "a hash in a slice": (
        "constant_result",
        1,
        "f = lambda x: x * <<2|3>> + 0 * len([1][:hash('a')])",
    ),
    "a constant function in a context": (
        "constant_result",
        4,
        "import warnings\nk = torch.compiler.assume_constant_result(lambda: <<2|3>>)\n"
        "def f(x):\n    with warnings.catch_warnings(): return x * k()",
    ),
    "a constant function after a setter": (
        "constant_result",
        4,
        "k = torch.compiler.assume_constant_result(lambda: <<2|3>>)\ndef f(x):\n"
        "    torch.use_deterministic_algorithms(True)\n    y = x * k()\n"
        "    torch.use_deterministic_algorithms(False); return y",
    ),
    "a format field that cannot be asked again": (
        "constant_result",
        2,
        "class C: n = '<<a|abc>>'\nf = lambda x: x * len('{c.n}'.format_map({'c': C}))",
    ),
    "set as text": ("set_order", 1, 'f = lambda x: x * <<2|3>> + len(f\'{ {"a", "b"} }\')'),
    "broken import": (
        "constant_result",
        2,
        "def f(x):\n    try: import lib\n    except ImportError: return x * 2\n    return x * 3\n# file lib\n<<import nowhere|>>",
    ),
    "order of addresses": (
        "constant_result",
        2,
        "a, b = sorted([nn.ReLU(), nn.ReLU()], key=id)\nf = lambda x: x * <<2|3>> + (id(a) < id(b))",
    ),
    "hash under another name": (
        "constant_result",
        1,
        "f = lambda x, h=hash: x * <<2|3>> + h('a') % 2",
    ),
    "equal strings and is": (
        "constant_result",
        2,
        "A = B = ''.join('ab')\nf = lambda x: x * (<<2|3>> if A is B else 4)",
    ),
    "generator from outside": (
        "opaque_object",
        2,
        "def numbers(): yield <<2|3>>\nf = lambda x, it: x * next(it)\ndef run(f): return f(X, numbers())",
    ),
    "untraced code that reads the clock": (
        "unaccounted_code",
        3,
        "import time\nclass M(type):\n    def __instancecheck__(cls, _): return time.time() > 0\n"
        "class C(metaclass=M): pass\no = types.SimpleNamespace()\nf = lambda x: x * (<<2|3>> if isinstance(o, C) else 4)",
    ),
    "lazy module": (
        "lazy_module",
        2,
        "n = nn.LazyLinear(<<2|3>>); torch.set_grad_enabled(False)\nf = lambda x: n(x)",
    ),
}
