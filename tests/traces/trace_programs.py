"""Small programs for `tests/programs/cases.py`. <<a|b>> is a for the writer, b once edited."""

MODEL = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(4, 4), nn.Linear(4, 4), nn.ReLU()
        self.scale = 2.0
    def forward(self, x): return self.b(self.act(self.a(x))) * self.scale
f = Net().requires_grad_(False)
"""
CUSTOM_OP = """
@torch.library.custom_op("edits::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor: return x * 2
twice.register_fake(lambda x: torch.empty_like(x))
def f(x): return twice(x).sum()
def run(f):
    x = X.clone().requires_grad_()
    f(x).backward()
    return x.grad
"""
INSTALLED = """
os.makedirs(folder := os.path.dirname(__file__) + "/pkg-0.dist-info")
with open(folder + "/METADATA", "w") as file: file.write("Name: pkg\\nVersion: <<1.0|2.0>>\\n")
"""

# The edit changes what eager computes.
CHANGE_THE_RESULT = {
    "constant in the function": "def f(x): return x * <<2|3>>",
    "operator in the function": "def f(x): return x <<+|->> 1",
    "constant in a helper": "def g(x): return x + <<1|2>>\ndef f(x): return g(x)",
    "helper of a helper": "def h(x): return x.<<sin|cos>>()\ng = lambda x: h(x)\nf = lambda x: g(x)",
    "helper in another file": "import lib\ndef f(x): return lib.g(x)\n# file lib\ng = lambda x: x * <<2|3>>",
    "import inside the function": """
def f(x):
    from lib import g
    return g(x)
# file lib
def g(x): return x * <<2|3>>""",
    "nested function": "def f(x):\n    def g(y): return y * <<2|3>>\n    return g(x)",
    "generator": "def g(x):\n    yield x\n    yield x * <<2|3>>\ndef f(x): return sum(g(x))",
    "decorator": """
def scaled(g):
    @functools.wraps(g)
    def wrapper(x): return g(x) * <<2|3>>
    return wrapper
g = scaled(lambda x: x + 1)
def f(x): return g(x)""",
    "context manager": """
@contextlib.contextmanager
def factor(): yield <<2|3>>
def f(x):
    with factor() as k: return x * k""",
    "after a graph break": """
def g(x): return x * <<2|3>>
def f(x):
    x = x + 1
    torch._dynamo.graph_break()
    return g(x)""",
    "global number": "K = <<2|3>>\ndef f(x): return x * K",
    "global's type": "K = <<1|1.0>>\ndef f(x): return x.long() * K",
    "global zero's sign": "K = <<0.0|-0.0>>\ndef f(x): return x + math.copysign(1, K)",
    "global string": "K = 'a  # <<b|c>>'\ndef f(x): return x * (2 if K[-1] == 'b' else 3)",
    "global in another file": "import lib\ndef f(x): return lib.g(x)\n# file lib\nK = <<2|3>>\ng = lambda x: x * K",
    "global that hides a builtin": "<<|abs = lambda x: x * 5>>\ndef f(x): return abs(x)",
    "helper's global that hides a builtin": "import lib\nf = lambda x: lib.g(x)\n# file lib\n<<|abs = torch.sin>>\ng = lambda x: abs(x)",
    "attribute that a module gains": "import lib\nf = lambda x: x * (3 if hasattr(lib, 'K') else 2)\n# file lib\n<<|K = 1>>",
    "list item": "KS = [1, <<2|3>>]\ndef f(x): return x * KS[1]",
    "list length": "KS = [2, 3<<|, 4>>]\ndef f(x):\n    for k in KS: x = x * k\n    return x",
    "dict value": "D = {'k': <<2|3>>}\ndef f(x): return x * D['k']",
    "dict order": "D = <<dict(a=1, b=2)|dict(b=2, a=1)>>\ndef f(x):\n    for k in D.values(): x = x * k + k\n    return x",
    "dict key that was missing": """
D = {<<|'k': 3>>}
def f(x):
    try: return x * D['k']
    except KeyError: return x * 2""",
    "set member": "S = {1, <<2|3>>}\ndef f(x): return x * (2 if 2 in S else 5)",
    "two names for one list": """
A = [2]; B = <<[2]|A>>
def f(x):
    A[0] = 5
    return x * B[0]
def run(f):
    A[0] = 2
    return f(X)""",
    "namedtuple's fields": "P = collections.namedtuple('P', '<<a b|b a>>')\np = P(2, 3)\nf = lambda x: x * p.a",
    "dataclass default": "@dataclasses.dataclass\nclass C:\n    k: int = <<2|3>>\nc = C()\nf = lambda x: x * c.k",
    "enum value": "class E(enum.Enum):\n    A = <<2|3>>\ndef f(x): return x * E.A.value",
    "enum member": "E = enum.Enum('E', 'A B')\ne = E.<<A|B>>\nf = lambda x: x * (2 if e is E.A else 3)",
    "closure value": "def make(k): return lambda x: x * k\nf = make(<<2|3>>)",
    "helper's closure": "def make(k): return lambda x: x * k\ng = make(<<2|3>>)\nf = lambda x: g(x)",
    "function in a closure": "def make(g): return lambda x: g(x)\nf = make(torch.<<sin|cos>>)",
    "partial": "g = functools.partial(torch.add, other=<<2|3>>)\ndef f(x): return g(x)",
    "default": "def g(x, k=<<2|3>>): return x * k\ndef f(x): return g(x)",
    "keyword default": "def g(x, *, k=<<2|3>>): return x * k\ndef f(x): return g(x)",
    "default of the function itself": "def f(x, k=<<2|3>>): return x * k",
    "method's default": "class C:\n    def g(self, x, k=<<2|3>>): return x * k\nc = C()\nf = lambda x: c.g(x)",
    "class attribute": "class C:\n    k = <<2|3>>\nc = C()\ndef f(x): return x * c.k",
    "base's attribute": "class B:\n    k = <<2|3>>\nclass C(B): pass\nf = lambda x: x * C.k",
    "new override": "class B:\n    def k(self): return 2\nclass C(B):\n    <<pass|def k(self): return 3>>\nc = C()\nf = lambda x: x * c.k()",
    "order of bases": "class A: k = 2\nclass B: k = 3\nclass C(<<A, B|B, A>>): pass\nc = C()\nf = lambda x: x * c.k",
    "new base": "class B: pass\nclass C(<<|B>>): pass\nc = C()\nf = lambda x: x * (3 if isinstance(c, B) else 2)",
    "property": "class C:\n    k = property(lambda self: <<2|3>>)\nc = C()\nf = lambda x: x * c.k",
    "static method": "class C:\n    g = staticmethod(lambda x: x * <<2|3>>)\nf = lambda x: C.g(x)",
    "constructor": "class C:\n    def __init__(self): self.k = <<2|3>>\nf = lambda x: x * C().k",
    "new __bool__": "class C:\n    <<pass|def __bool__(self): return False>>\nc = C()\nf = lambda x: x * (2 if c else 3)",
    "method that an instance hides": "class C:\n    def k(self): return 2\nc = C()\n<<|c.k = lambda: 3>>\nf = lambda x: x * c.k()",
    "object of a local class": """
def make():
    class C:
        def __init__(self): self.k = <<2|3>>
    return C()
c = make()
def f(x): return x * c.k""",
    "module's attribute": MODEL + "f.scale = <<2.0|3.0>>",
    "activation module": MODEL + "f.act = nn.<<ReLU|Tanh>>()",
    "patched forward of a torch module": MODEL + "<<|nn.ReLU.forward = lambda self, x: x.tanh()>>",
    "patched forward of one instance": MODEL + "<<|f.act.forward = torch.tanh>>",
    "patched F.relu": MODEL + "<<|F.relu = lambda x, inplace=False: x.tanh()>>",
    "patched F.gelu": "<<|F.gelu = lambda x: x.tanh()>>\ndef f(x): return F.gelu(x)",
    "patched torch.relu, which F.relu calls": MODEL + "<<|torch.relu = lambda x: x.tanh()>>",
    "patched tensor method": "<<|torch.Tensor.sin = lambda x: x.cos()>>\ndef f(x): return x.sin()",
    "tensor method under another name": "<<|torch.Tensor.sin = torch.Tensor.cos>>\nf = lambda x: x.sin()",
    "replaced __code__": "def g(x): return x * 2\n<<|g.__code__ = (lambda x: x * 3).__code__>>\nf = lambda x: g(x)",
    "new forward hook": MODEL + "<<|f.a.register_forward_hook(lambda m, i, o: o + 1)>>",
    "new pre-hook": MODEL + "<<|f.b.register_forward_pre_hook(lambda m, i: i[0] + 1)>>",
    "edited hook": MODEL + "f.a.register_forward_hook(lambda m, i, o: o + <<1|2>>)",
    "global hook": MODEL
    + "<<|nn.modules.module.register_module_forward_hook(lambda m, i, o: o + (m is f.a))>>",
    "weights untied": MODEL + "<<f.b.weight = f.a.weight|>>",
    "weights tied": MODEL + "<<|f.b.weight = f.a.weight>>",
    "one module twice": MODEL + "<<f.b = f.a|>>",
    "bias removed": MODEL + "<<|f.a.bias = None>>",
    "train and eval": "n = nn.BatchNorm1d(4, momentum=0.0).requires_grad_(False).train(<<False|True>>)\nf = lambda x: n(x)",
    "variable's value": "os.environ['K'] = '<<2|3>>'\ndef f(x): return x * int(os.environ['K'])",
    "variable that was unset": "<<|os.environ['K'] = '3'>>\nf = lambda x: x * int(os.environ.get('K', 2))",
    "variable through getenv": "<<|os.environ['K'] = '3'>>\nf = lambda x: x * int(os.getenv('K', 2))",
    "variable with a computed name": "<<|os.environ['K_1'] = ''>>\nN = 1\nf = lambda x: x * (3 if f'K_{N}' in os.environ else 2)",
    "grad mode": "def f(x): return x * (2 if torch.is_grad_enabled() else 3)\ntorch.set_grad_enabled(<<True|False>>)",
    "autocast": "def f(x): return x @ x.T\ndef run(f):\n    with torch.autocast('cpu', enabled=<<False|True>>): return f(X)",
    "autocast's dtype": "def f(x): return x @ x.T\ndef run(f):\n    with torch.autocast('cpu', torch.<<bfloat16|float16>>): return f(X)",
    "default dtype": "torch.set_default_dtype(torch.<<float32|float64>>)\nf = lambda x: x + torch.ones(4)",
    "deterministic mode": "torch.use_deterministic_algorithms(<<False|True>>)\nf = lambda x: x.sin() + torch.are_deterministic_algorithms_enabled()",
    "answer of a getter": "torch.backends.cuda.matmul.allow_tf32 = <<False|True>>\nf = lambda x: x.sin() + torch._C._get_cublas_allow_tf32()",
    "input's shape": "def f(x): return x * x.shape[0]\ndef run(f): return f(X[:<<2|3>>])",
    "input's dtype": "def f(x): return x / 2\ndef run(f): return f(X.to(torch.<<float32|float64>>))",
    "input's strides": "f = lambda x: x + x.stride(0)\ndef run(f): return f(<<X|X.T.contiguous().T>>)",
    "one input twice": "def f(x, y): return x.add_(1) + y\ndef run(f): return f(x := X.clone(), <<X.clone()|x>>)",
    "number as an argument": "def f(x, k): return x * k\ndef run(f): return f(X, <<2|3>>)",
    "custom op's backward": CUSTOM_OP + "twice.register_autograd(lambda ctx, grad: grad * <<2|5>>)",
    "library's __version__": "import lib\nf = lambda x: x * (2 if lib.__version__ < '2' else 3)\n# file lib\n__version__ = '<<1.0|2.0>>'",
    "library's installed version": INSTALLED
    + "f = lambda x: x * (2 if importlib.metadata.version('pkg') < '2' else 3)",
    "library that is newly installed": "import importlib.util\nf = lambda x: x * (3 if importlib.util.find_spec('lib') else 2)\n<<|# file lib>>\n",
}

# Eager computes the same, but a compile might not.
CHANGE_THE_COMPILE = {
    "Inductor's config": "torch._inductor.config.epilogue_fusion = <<True|False>>\nf = lambda x: x * 2",
    "AOTAutograd's config": "torch._functorch.config.cse = <<True|False>>\nf = lambda x: x * 2",
    "Dynamo's config": "torch._dynamo.config.specialize_int = <<False|True>>\nf = lambda x: x * 2",
    "options": "OPTIONS = {'options': {'epilogue_fusion': <<True|False>>}}\nf = lambda x: x * 2",
    "dynamic": "OPTIONS = {'dynamic': <<False|True>>}\nf = lambda x: x * 2",
    "fullgraph": "OPTIONS = {'fullgraph': <<True|False>>}\nf = lambda x: x * 2",
    "mark_dynamic": "<<|torch._dynamo.mark_dynamic(X, 0)>>\nf = lambda x: x * 2\ndef run(f): return f(X)",
    "attention backend": "torch.backends.cuda.enable_flash_sdp(<<True|False>>)\nf = lambda x: x * 2",
    "threads": "torch.set_num_threads(<<1|2>>)\nf = lambda x: x * 2",
    "pass with a uuid": """
class Pass(torch._inductor.custom_graph_pass.CustomGraphPass):
    def __call__(self, graph): pass
    def uuid(self): return '<<a|b>>'
torch._inductor.config.post_grad_custom_post_pass = Pass()
f = lambda x: x * 2""",
}

STILL_HIT = {
    "new weights": "torch.manual_seed(<<0|1>>)" + MODEL,
    "new input values": "f = lambda x: x * 2\ndef run(f): return f(X + <<0|1>>)",
    "comment above": "<<|# A remark.\n\n>>" + MODEL,
    "comments around a graph break": """
def f(x):
    x = x + 1<<|\n    # One.>>
    with torch.no_grad():
        torch._dynamo.graph_break()<<|\n    # Two.\n>>
        x = x * 2
        print(end="")
    return x - 3""",
    "closure across a graph break": """
def make(k):
    def f(x):
        g = lambda y: y * k + x<<|\n        # A remark.>>
        y = x + 1
        torch._dynamo.graph_break()
        return g(y)
    return f
f = make(2)""",
    "unrelated function and global": "K = <<1|2>>\ndef g(): return <<1|2>>\nf = lambda x: x * 2",
    "unrelated method": MODEL + "Net.describe = lambda self: <<1|2>>",
    "unrelated variable": "os.environ['<<A|B>>'] = '1'\nf = lambda x: x * int(os.environ.get('K', 2))",
    "training": MODEL
    + """
f.requires_grad_()
def run(compiled):
    f.zero_grad()
    compiled(X + <<0|1>>).square().sum().backward()
    return [one.grad for one in f.parameters()]""",
    "checkpointing": """
import torch.utils.checkpoint as c
def f(x): return c.checkpoint(torch.sin, x, use_reentrant=False).sum()
def run(f): return torch.autograd.grad(f(x := (X + <<0|1>>).requires_grad_()), x)""",
    "other sizes of a dynamic graph": "OPTIONS = {'dynamic': True}\nf = lambda x: x * x.shape[0]\ndef run(f): return [f(torch.ones(n, 3)) for n in <<(5, 6)|(7, 9)>>]",
    "sizes that become dynamic": "f = lambda x: x * x.shape[0]\ndef run(f): return [f(torch.ones(n, 3)) for n in (4, <<5, 6|7, 9>>)]",
    "several variants": "def f(x, up): return x + 1 if up else x - 1\ndef run(f): return [f(X, up) for up in (True, False, <<True|False>>)]",
    "side effects": "LOG = []\ndef f(x):\n    LOG.append(x + 1)\n    return x * 2\ndef run(f):\n    LOG.clear()\n    return f(X + <<0|1>>), list(LOG)",
    "id as a key": """
class C: pass
others, c = [C() for _ in range(<<1|9>>)], C()
def f(x): return x * 2, {id(c): 1}
def run(f): return (out := f(X))[0], id(c) in out[1]""",
    "lines of a traceback": """
import traceback<<|\n# One.>>
@torch.compiler.disable
def fails(): raise KeyError
def f(x):<<|\n    # Two.>>
    x = x + 1<<|\n    # Three.\n>>
    fails()
    return x
def run(f):
    try: f(X)
    except KeyError as error:
        return [one.lineno for one in traceback.extract_tb(error.__traceback__) if one.filename == __file__]""",
    "inference mode and autocast": MODEL
    + """
def run(f):
    with torch.inference_mode(), torch.autocast('cpu'): return f(X + <<0|1>>)""",
    "default device": "torch.set_default_device('cpu')\nf = lambda x: x + torch.ones(4)\ndef run(f): return f(X + <<0|1>>)",
    "sets that are only asked": "S = {'a', 'b', 'c'}\nf = lambda x: x * len({'a', 'd', 'e'} | set(['f'])) + ('a' in {'a', 'b'}) + sum({1, 2, 3})\ndef run(f): return f(X + <<0|1>>)",
    "after reset": "f = lambda x: x * 2\ndef run(f):\n    first = f(X + <<0|1>>)\n    torch._dynamo.reset()\n    return first, f(X)",
    "returned objects": "@dataclasses.dataclass\nclass Out:\n    y: object\n    how: object\nf = lambda x: Out(x * 2, (torch.relu, torch.int8, Out))\ndef run(f): return (out := f(X + <<0|1>>)).y, out.how[1], out.how[2] is Out, out.how[0] is torch.relu",
}

# Each with the name of the reason.
REFUSED = {
    "id in the graph": (
        "constant_result",
        "class C: pass\nc = C()\nf = lambda x: x * <<2|3>> + (torch.full([1], id(c)) > 0)",
    ),
    "id in a guard": (
        "constant_result",
        "class C: pass\nc = C()\nD = {<<|id(c): 1>>}\nf = lambda x: x * (3 if id(c) in D else 2)",
    ),
    "loop over a set": (
        "set_order",
        "f = lambda x: x * <<2|3>> + sum(len(name) for name in {'a', 'bb', 'ccc'})",
    ),
    "joined set": ("set_order", "S = {'a', 'bb'}\nf = lambda x: x * <<2|3>> + len(''.join(S))"),
    "unpacked set": ("set_order", "f = lambda x: x * <<2|3>> + len([*{'a', 'bb', 'ccc'}][0])"),
    "keys from a set": (
        "set_order",
        "S = {'a', 'bb'}\nf = lambda x: x * <<2|3>> + len(next(iter(dict.fromkeys(S))))",
    ),
    "taken from a set": ("set_order", "f = lambda x: x * <<2|3>> + len({'a', 'b', 'c'}.pop())"),
    "float that torch specialises late": (
        "uncached_graph",
        "OPTIONS = {'dynamic': True}\nf = lambda x, k: (x * k, k / 4)\ndef run(f): return f(X, <<2.0|3.0>>)",
    ),
    "hash": ("constant_result", "f = lambda x: x * <<2|3>> + hash('a') % 2"),
    "another backend": (
        "other_backend",
        "OPTIONS = {'backend': 'eager'}\nf = lambda x: x * <<2|3>>",
    ),
    "graphs switched off": (
        "switched_off",
        "OPTIONS = {'options': {'fx_graph_remote_cache': False}}\nf = lambda x: x * <<2|3>>",
    ),
    "plain tensor subclass": (
        "special_input",
        "torch._inductor.config.fallback_by_default = False\nclass T(torch.Tensor): pass\ndef f(x): return x[: <<1|2>>]\ndef run(f): return f(X.as_subclass(T))",
    ),
    "no backward": ("uncached_graph", MODEL + "f.requires_grad_().scale = <<2.0|3.0>>"),
    "optimizer's own _init_group": (
        "uncovered_code",
        """
class Own(torch.optim.SGD):
    def _init_group(self, *lists): return super()._init_group(*lists)
def f(optimizer): optimizer.step()
def run(f):
    weight = nn.Parameter(X.clone()); weight.grad = X.cos()
    f(Own([weight], <<0.1|0.2>>))
    return weight""",
    ),
}
