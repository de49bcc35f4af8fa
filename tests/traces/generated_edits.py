"""Random small programs. Each hides numbers in odd places, and the edit changes one of them."""

import random

# How to define `n{i}` with the number {k} in it, and how to read that number back.
HIDING_PLACES = [
    ("n{i} = {k}", "n{i}"),
    ("n{i} = [0, ({k},)]", "n{i}[1][0]"),
    ("n{i} = dict(a=dict(b={k}))", "n{i}.get('a')['b']"),
    ("def n{i}(): return {k}", "n{i}()"),
    ("def n{i}(k={k}): return k", "n{i}()"),
    ("def n{i}(*, k=({k},)): return k[0]", "n{i}()"),
    ("n{i} = (lambda k: lambda: k)({k})", "n{i}()"),
    ("n{i} = functools.partial(lambda k: k, {k})", "n{i}()"),
    ("def n{i}(): return n{i}.k\nn{i}.k = {k}", "n{i}()"),
    ("class n{i}: k = {k}", "n{i}.k"),
    ("class n{i}: k = {k}", "n{i}().k"),
    ("class n{i}:\n    @classmethod\n    def k(cls): return {k}", "n{i}.k()"),
    ("class N{i}:\n    def __call__(self): return {k}\nn{i} = N{i}()", "n{i}()"),
    ("class N{i}:\n    def __len__(self): return {k}\nn{i} = N{i}()", "len(n{i})"),
    ("class N{i}:\n    def __getattr__(self, _): return {k}\nn{i} = N{i}()", "n{i}.k"),
    ("class N{i}:\n    __slots__ = 'k',\nn{i} = N{i}()\nn{i}.k = {k}", "n{i}.k"),
    ("class N{i}:\n    def k_1(self): return {k}\nn{i} = N{i}()", "getattr(n{i}, 'k_' + str(1))()"),
    ("n{i} = types.SimpleNamespace(k={k})", "n{i}.k"),
    ("n{i} = enum.IntEnum('N', dict(K={k}))", "n{i}.K.value"),
    ("n{i} = collections.OrderedDict(k={k})", "n{i}['k']"),
    ("n{i} = nn.Identity()\nn{i}.register_forward_hook(lambda *_: {k})", "n{i}(0)"),
    ("os.environ['N{i}'] = '{k}'", "int(os.getenv('N{i}'))"),
]
STEPS = [
    "x = x * {n}",
    "x = x.sin() + {n}",
    "for _ in range({n}): x = x + 1",
    "x = x + 1 if {n} % 2 else x - 1",
    "x = (lambda y: y - {n})(x)",
    "x = x + 1; torch._dynamo.graph_break(); x = x * {n}",
]


def program(seed):
    chance = random.Random(seed)
    count = chance.randint(2, 4)
    edited = chance.randrange(count)
    definitions, body = [], []
    for i in range(count):
        # The edited one goes by the seed, so that few programs reach every hiding place.
        place = seed if i == edited else chance.randrange(len(HIDING_PLACES))
        definition, read = HIDING_PLACES[place % len(HIDING_PLACES)]
        k = chance.randint(2, 4)
        definitions.append(definition.format(i=i, k=f"<<{k}|{k + 1}>>" if i == edited else k))
        step = chance.choice(STEPS).format(n=read.format(i=i))
        if chance.random() < 0.5:
            definitions.append(f"def step{i}(x):\n    {step}\n    return x")
            step = f"x = step{i}(x)"
        body.append(f"    {step}\n")
    return "\n".join([*definitions, f"def f(x):\n{''.join(body)}    return x"])
