"""State that shapes a compiled model, although no traced code names it. `N` is 2 or 3."""

import json

from scripts.machines import PROJECT
from tests.gpu.runs import counts, launches

SHARED = {
    "overlapping views": """
def setup(self):
    self.cache = torch.ones(256).to(DEVICE)
    self.mine = self.cache[N * 32 : N * 32 + 32]
def f(self, x):
    self.cache.mul_(2)
    return x + self.mine""",
    "one storage or two": """
def setup(self):
    self.k = torch.ones(32).to(DEVICE)
    self.v = torch.ones(32).to(DEVICE) if N == 2 else self.k.view(32)
def f(self, x):
    self.k.add_(1)
    return x + self.v""",
    "a misaligned view": """
def setup(self): self.register_buffer('bias', torch.ones(1024).to(DEVICE)[N * 34 : N * 34 + 32])
def f(self, x): return x + self.bias""",
    "the order of an array": """
import numpy
def setup(self): self.table = numpy.ones((32, 32), numpy.float32, order='CF'[N - 2])
def f(self, x): return x @ torch.from_numpy(self.table).to(x.device)""",
    "the keys of a user's hooks": """
def setup(self): self.layer_hooks = {N: torch.tanh}
def f(self, x): return self.layer_hooks[2](x) if 2 in self.layer_hooks else x + 1""",
    "a named tuple's default": """
Options = __import__('collections').namedtuple('Options', 'h k', defaults=[N])
def f(self, x): return x + Options(x).k""",
    "a pytree's node": """
class Batch:
    def __init__(self, items): self.items = items
torch.utils._pytree.register_pytree_node(Batch, lambda b: (b.items[:N], None), lambda c, _: c)
def f(self, x): return sum(torch.utils._pytree.tree_leaves(Batch([x, x + 1, x + 2])))""",
    "a class that becomes a node": """
@__import__('dataclasses').dataclass
class Out: h: torch.Tensor
if N == 3: torch.utils._pytree.register_dataclass(Out)
def f(self, x): return torch.utils._pytree.tree_map_only(torch.Tensor, torch.sin, Out(x + 1)).h""",
    "a substitute": """
import binascii
@torch.compiler.substitute_in_graph(binascii.crc32, skip_signature_check=True)
def crc(data, value=0): return N
def f(self, x): return x + binascii.crc32(b'a')""",
    "a dynamic buffer": """
def setup(self):
    self.table = torch.ones(16, 32).to(DEVICE)
    if N == 3: torch._dynamo.mark_dynamic(self.table, 0)
def f(self, x): return x + self.table.sum(0)""",
    "the decorator's dynamic sizes": "DYNAMIC = [0, 1][: N - 1]\ndef f(self, x): return x.sum(-1)",
    "a protocol": """
import typing
@typing.runtime_checkable
class HasBias(typing.Protocol): bias: int
class Config: pass
def setup(self):
    self.config = Config()
    if N == 2: self.config.bias = 1
def f(self, x): return x + 1 if isinstance(self.config, HasBias) else x * 2""",
    "a variable that is unset": """
if N == 3: os.environ['PLUGIN_FLAG'] = '1'
def flag(name): return os.getenv(name, '0') == '1'
def f(self, x): return x + 1 if flag('PLUGIN_FLAG') else x * 2""",
    "a function that raises": """
class Kernel:
    def check(self, x):
        if x.size(1) % self.block: raise NotImplementedError
def setup(self):
    self.kernel = Kernel()
    self.kernel.block = 5 if N == 2 else 8
def f(self, x):
    try: self.kernel.check(x)
    except NotImplementedError: return x * 2
    return x + 1""",
    "an attribute of a function": """
def loader(param, weight): param.copy_(weight)
loader.transposed = N == 3
def setup(self): self.loader = loader
def f(self, x): return x + 1 if self.loader.transposed else x * 2""",
    "a module's computed attribute": """
envs = type(os)('plugin_envs')
envs.__getattr__ = lambda name: N
def setup(self): self.envs = envs
def f(self, x): return x * self.envs.SCALE""",
    "an operator that may be missing": """
if N == 3: torch.library.define('plugin::fast', '(Tensor x) -> Tensor')
def setup(self): self.ops = torch.ops.plugin
def f(self, x): return x + 1 if hasattr(self.ops, 'fast') else x * 2""",
    "an autocast object": """
def setup(self): self.amp = torch.autocast('cuda', dtype=torch.bfloat16, enabled=N == 2)
def f(self, x):
    with self.amp: return (x @ self.weight).float() + 1""",
    "an enum's values": """
Mode = __import__('enum').Enum('Mode', {'FAST': N, 'SAFE': 5 - N})
def f(self, x): return x + 1 if Mode(2) is Mode.FAST else x * 2""",
    "a gradient": """
def setup(self):
    if N == 3: self.weight.grad = torch.ones_like(self.weight)
def f(self, x): return x + 1 if self.weight.grad is None else x * 2""",
    "the module of a class": """
class Method: __module__ = ('marlin', 'cutlass')[N - 2]
def setup(self): self.method = Method()
def f(self, x): return x + 1 if 'marlin' in str(type(self.method)) else x * 2""",
    "the schema of an operator without rules": """
@torch.library.custom_op('plugin::touch', mutates_args=['x', 'y'][: N - 1])
def touch(x: torch.Tensor, y: torch.Tensor) -> None: pass
def f(self, x):
    a, b = x + 1, x * 2
    before = b.cos()
    touch(a, b)
    return a + b.cos() + before""",
    "the base of overlapping views": """
def setup(self):
    pool = torch.ones((256,) if N == 2 else (2, 128)).to(DEVICE).view(-1)
    self.a, self.b = pool[:32], pool[16:48]
def f(self, x):
    self.a.add_(1)
    return x + self.b""",
    "the layout of a gradient": """
def setup(self): self.weight.grad = torch.ones(32, 32).to(DEVICE).transpose(0, N - 2)
def f(self, x): return x + self.weight.grad[0]""",
    "a package that may be missing": """
import importlib.util
if N == 3: open('fast_kernels.py', 'w').close()
importlib.invalidate_caches()
def has(name): return importlib.util.find_spec(name) is not None
def f(self, x): return x * 5 if has('fast_kernels') else x + 1""",
    "the source of a kernel": """
import triton, triton.language as tl
@triton.jit
def fill(target): tl.store(target + tl.arange(0, 32), 777)
fill._unsafe_update_src(fill.src.replace('777', str(N)))
def f(self, x):
    fill[(1,)](y := torch.empty_like(x))
    return y""",
    "a special class method": """
import abc
class Quantised(abc.ABC):
    if N == 3: __subclasshook__ = classmethod(lambda cls, other: True)
class Method: pass
def setup(self): self.method = Method()
def f(self, x): return x + 1 if isinstance(self.method, Quantised) else x * 5""",
    "a class in a union": """
import abc
class Base(abc.ABC): pass
class Quantised(Base): pass
class Method: pass
if N == 3: Quantised.register(Method)
Known = Base | int
def setup(self): self.method = Method()
def f(self, x): return x + 1 if isinstance(self.method, Known) else x * 5""",
    "the order of a set": """
def setup(self): self.taps = set([1, 9] if N == 2 else [9, 1])
def f(self, x):
    for tap in self.taps: x = x.sin() * tap
    return x""",
    "a signature": """
import inspect
def setup(self): self.found = inspect.signature((lambda s: s) if N == 2 else (lambda *, s: s))
def f(self, x): return x + (self.found.parameters['s'].kind == inspect.Parameter.KEYWORD_ONLY)""",
    "a method of torch's that is overridden": """
class Act(torch.nn.Tanh):
    if N == 3: _call_impl = lambda self, x: self.forward(x) * 5
def setup(self): self.act = Act()
def f(self, x): return self.act(x) + 1""",
    "a tensor that becomes a buffer": """
wrap = torch.nn.Buffer if N == 3 else torch.clone
def setup(self): self.held = [wrap(torch.ones(32).to(DEVICE))]
def f(self, x): return x + 1 if isinstance(self.held[0], torch.nn.Buffer) else x * 5""",
    "a registered namesake": """
import abc
class Fusable(abc.ABC): pass
kinds = [type('Method', (), {}) for _ in range(2)]
Fusable.register(kinds[N - 2])
def setup(self): self.method = kinds[0]()
def f(self, x): return x + 1 if isinstance(self.method, Fusable) else x * 5""",
    "the order of a set with a computed name": """
def setup(self): self.kind, self.q_taps = 'q', set([1, 9] if N == 2 else [9, 1])
def f(self, x):
    for tap in getattr(self, self.kind + '_taps'): x = x.sin() * tap
    return x""",
    # The hook stays, so this comes last.
    "a hook of all modules": """
def setup(self):
    self.act = torch.nn.ReLU()
    if N == 3: torch.nn.modules.module.register_module_forward_hook(lambda m, a, out: out * 3)
def f(self, x): return self.act(x) + 1""",
}
UNSHARED = {
    "a constant function's global": """
@torch.compiler.assume_constant_result
def limit(): return N
def f(self, x): return x + limit()""",
    "a method that a constant function calls": """
class Config:
    heads = N
    def head_size(self): return 96 // self.heads
@torch.compiler.assume_constant_result
def scale_for(config): return config.head_size()
def setup(self): self.config = Config()
def f(self, x): return x * scale_for(self.config)""",
    "a property of a metaclass": """
class Meta(type):
    scale = property(lambda cls: N)
class Settings(metaclass=Meta): pass
def f(self, x): return x * Settings.scale""",
    "an autograd function in the graph": """
@torch.compiler.allow_in_graph
class Scale(torch.autograd.Function):
    forward = backward = staticmethod(lambda ctx, x: x * N)
def f(self, x): return Scale.apply(x) + 1""",
    "a constant function's file": """
open('limit', 'w').write(str(N))
@torch.compiler.assume_constant_result
def limit(): return int(open('limit').read())
def f(self, x): return x + limit()""",
}
MAY_BE_SHARED = {
    "a quantised weight": """
from torch.utils._pytree import tree_map_only
class Q(torch.Tensor):
    def __new__(cls, q, scale):
        return torch.Tensor._make_wrapper_subclass(cls, q.shape, dtype=torch.float, device=q.device)
    def __init__(self, q, scale): self.q, self.scale = q, scale
    def __repr__(self): return 'Q'
    def __tensor_flatten__(self): return ['q'], self.scale
    @staticmethod
    def __tensor_unflatten__(inner, scale, size, stride): return Q(inner['q'], scale)
    __torch_function__ = torch._C._disabled_torch_function_impl
    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs=None):
        if op is torch.ops.aten.detach.default: return Q(args[0].q, args[0].scale)
        return op(*tree_map_only(Q, lambda t: t.q.float() * t.scale, args), **(kwargs or {}))
def setup(self): self.w = Q(torch.ones(32, dtype=torch.int8).to(DEVICE), N)
def f(self, x): return x + self.w""",
}


def test_a_reader_is_served_only_where_that_state_is_the_writers(plain_replica, tmp_path):
    every = UNSHARED | MAY_BE_SHARED | SHARED
    programs = {name: f"N = int(os.environ['N'])\n{source}" for name, source in every.items()}

    def start(n, **env):
        machine = plain_replica(tmp_path, DEVICE="0", NULLGPU_SEED="all", N=str(n), **env)
        (machine.root / "work" / "programs.json").write_text(json.dumps(programs))
        machine.copy_in(PROJECT / "tests/programs/gpu_steps.py")
        return machine.run([machine.copy_in(PROJECT / "tests/programs/vllm_modules.py")])

    writer, stock = start(2), start(3, CACHEKIT_URL="")
    same, changed = (start(n, CACHEKIT_MODE="read-only") for n in (2, 3))
    assert counts(same, "calls traced").keys() - MAY_BE_SHARED.keys() == UNSHARED.keys()
    assert counts(changed, "calls traced").keys() == every.keys()
    for reader, expected in ((same, writer), (changed, stock)):
        assert launches(reader, without=["cubin"]) == launches(expected, without=["cubin"])
