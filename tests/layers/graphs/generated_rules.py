"""Random programs in which a rule that runs inside the compiler reads a number from a container."""

import random

# How to put `{}` into a container, and how to get it out of `{}` again.
CONTAINERS = [
    ("[0, {}]", "{}[1]"),
    ("({},)", "{}[0]"),
    ("dict(k={})", "{}['k']"),
    ("collections.deque([{}])", "{}[-1]"),
    ("collections.UserDict(k={})", "{}.get('k')"),
    ("collections.defaultdict(lambda v={}: v)", "{}.default_factory()"),
    ("collections.namedtuple('N', 'k')({})", "{}.k"),
    ("dataclasses.make_dataclass('D', ['k'])({})", "{}.k"),
    ("argparse.Namespace(k={})", "{}.k"),
    ("types.SimpleNamespace(k={})", "getattr({}, 'k')"),
    ("types.MappingProxyType(dict(k={}))", "{}['k']"),
    ("type('C', (), dict(k=[{}]))()", "{}.k[0]"),
    ("type('C', (list,), dict())([{}])", "{}[0]"),
    ("(lambda v: lambda: v)({})", "{}()"),
    ("functools.partial(lambda v: v, {})", "{}()"),
    ("functools.cache(lambda v={}: v)", "{}()"),
    ("functools.singledispatch(lambda _, v={}: v)", "{}(0)"),
    ("itertools.repeat({})", "next({})"),
    ("module_with({})", "{}.k"),
    ("ValueError({})", "{}.args[0]"),
]
# How to define `f` around the expression `{}`.
RULES = [
    "f = using_backward(lambda _, g: g * {})\nrun = gradient",
    "library = torch.library.Library('cases', 'DEF')\nlibrary.define('op(Tensor x) -> Tensor')\n"
    "library.impl('op', lambda x: x * {})\nf = lambda x: torch.ops.cases.op(x)",
    "library = torch.library.Library('aten', 'IMPL')\n"
    "library.impl('mish', lambda x: x * {}, 'AutogradCPU')\nf = lambda x: F.mish(x)",
    "helper = torch.compiler.allow_in_graph(lambda x: x.sin() * {})\n"
    "f = lambda x: torch.utils.checkpoint.checkpoint(lambda y: helper(y), x, use_reentrant=False)\n"
    "run = gradient",
]
_START = """
import itertools, torch.utils.checkpoint
def module_with(value):
    module = types.ModuleType('made')
    module.k = value
    return module
"""


def program(seed):
    chance = random.Random(seed)
    k = chance.randint(2, 5)
    made, read = f"<<{k}|{k + 1}>>", "held"
    # The first goes by the seed, so that few programs reach every container.
    nested = [CONTAINERS[seed % len(CONTAINERS)], *chance.sample(CONTAINERS, chance.randint(0, 1))]
    chance.shuffle(nested)
    for put, _ in nested:
        made = put.format(made)
    for _, get in reversed(nested):
        read = get.format(read)
    if chance.random() < 0.5:
        made, read = f"{made}\ndef number(): return {read}", "number()"
    return f"{_START}held = {made}\n{chance.choice(RULES).format(read)}"
