import sys
import types

import pytest
import torch

from cachekit_plugins.fingerprints import libraries
from cachekit_plugins.fingerprints.code import fingerprint
from cachekit_plugins.fingerprints.unaccounted import Unaccounted


def digest_of(source, filename="model.py"):
    module = sys.modules["user_model"] = types.ModuleType("user_model")
    helpers = sys.modules["user_helpers"] = types.ModuleType("user_helpers")
    vars(module).update(torch=torch, helpers=helpers)
    try:
        exec(compile(source, filename, "exec"), vars(module))
        return fingerprint(module.f)
    finally:
        del sys.modules["user_model"], sys.modules["user_helpers"]


EDITS = {
    "constant": "def f(x): return x * EDIT",
    "default": "def f(x, n=EDIT): return x * n",
    "keyword default": "def f(x, *, n=EDIT): return x * n",
    "nested function": "def f(x): return (lambda: x * EDIT)()",
    "closure": "f = (lambda n: lambda x: x * n)(EDIT)",
    "global": "N = EDIT\ndef f(x): return x * N",
    "global set": "N = {'a', 'b', EDIT}\ndef f(x): return x in N",
    "recursive callee": "def g(x): return f(x) * EDIT\ndef f(x): return g(x)",
    "other module": "helpers.n = EDIT\ndef f(x): return x * helpers.n",
    "local import": "helpers.n = EDIT\ndef f(x):\n from user_helpers import n\n return x * n",
    "method": "class C:\n def m(self): return EDIT\nc = C()\ndef f(x): return c.m()",
    "base class": "class B: n = EDIT\nclass f(B): pass",
    "instance field": "class C: pass\nc = C()\nc.n = EDIT\ndef f(x): return x * c.n",
    "slot": "class C: __slots__ = ('n',)\nc = C()\nc.n = EDIT\ndef f(x): return x * c.n",
    "enum value": "import enum\nclass E(enum.Enum): A = EDIT\ndef f(x): return x * E.A.value",
    "builtin method": "f = {'n': EDIT}.get",
    "autograd function": "class F(torch.autograd.Function): n = EDIT\nf = F.apply",
    "library's holder": "import functools\nf = functools.partialmethod(lambda: EDIT)",
    "deque": "import collections\nD = collections.deque([EDIT])\ndef f(): return D[0]",
    "thread-local": "import threading\nL = threading.local()\nL.n = EDIT\ndef f(): return L.n",
    "context variable": "from contextvars import *\nf = ContextVar('n')\nf.set(EDIT)",
    "method descriptor": "f = [0, 0, torch.Tensor.sin, torch.Tensor.cos][EDIT]",
    "partial": "import functools\nf = functools.partial(torch.mul, other=EDIT)",
    "memoised": "import functools\n@functools.cache\ndef f(): return EDIT",
    "torch's decorator": "@torch.no_grad()\ndef f(x): return x * EDIT",
    "tensor": "T = torch.full((2, 3), EDIT).t()\ndef f(x): return x * T",
    "array": "import numpy\nA = numpy.full(2, EDIT)\ndef f(x): return x * A",
    "module's weights": "m = torch.nn.PReLU(init=EDIT)\ndef f(x): return m(x)",
    "dtype": "D = [0, 0, torch.half, torch.float][EDIT]\ndef f(x): return x.to(D)",
    "torch function": "g = [0, 0, torch.sin, torch.cos][EDIT]\ndef f(x): return g(x)",
    "missing module": "m = [0, 0, None, helpers][EDIT]\ndef f(x): return x if m is None else -x",
    "probe of a module": "helpers.nEDIT = 1\ndef f(x): return hasattr(helpers, 'n2')",
    "torch's enum": "S = torch._C._SDPBackend\ndef f(x): return S.MATH, EDIT",
    "operators": "aten = torch.ops.aten\ndef f(x, ops=aten): return ops.mul(x, EDIT)",
    "annotation": "def g(x: EDIT): pass\ndef f(): return g.__annotations__['x']",
    "type hints": "import typing\nclass C: n: EDIT\ndef f(): return typing.get_type_hints(C)",
    "docstring": "class C: 'EDIT'\ndef f(): return int(C.__doc__)",
    "variable": "import os\nos.environ['POWER'] = 'EDIT'\ndef f(x): return os.getenv('POWER')",
    "variable with a default": "import os\nos.environ['POWER'] = 'EDIT'\n"
    "def f(x): return os.getenv('POWER', default='1')",
    "variable with no default": "import os\nos.environ['POWER'] = 'EDIT'\n"
    "def f(x): return os.environ.get('POWER', default=None)",
    "silenced warnings": "import warnings\ndef f(x):\n with warnings.catch_warnings(): return EDIT",
    "named tuple": "import typing\nclass P(typing.NamedTuple): n: int = EDIT\nf = P",
    "local class": "def f():\n class C: n = EDIT\n return C.n",
    "local class with a method": "def f():\n class C:\n  def m(self): return EDIT\n return C().m()",
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_changes_it_and_a_comment_or_another_folder_does_not(name, monkeypatch):
    monkeypatch.setenv("POWER", "")
    before, after = (EDITS[name].replace("EDIT", number) for number in "23")
    assert digest_of(before) != digest_of(after)
    assert digest_of(before) == digest_of(f"# A comment.\n\n{before}", "/elsewhere/model.py")


@pytest.mark.parametrize(
    ("owner", "read"),
    [
        ("torch.Tensor", "x.gain"),
        ("torch.nn.Module", "torch.nn.Linear.gain"),
        ("torch.nn.functional.relu", "torch.nn.functional.relu.gain"),
        ("torch.ops.aten.sin", "torch.ops.aten.sin.gain"),
        ("torch.ops.aten.sin.default", "getattr(op, 'gain')"),
        ("log", "log.gain"),
    ],
)
def test_a_value_that_is_hung_on_a_librarys_object_counts(owner, read, monkeypatch):
    setup = "import logging\nlog = logging.getLogger('a')\nop = torch.ops.aten.sin.default\n"
    scope = {"torch": torch}
    exec(setup, scope)
    digests = []
    for gain in (2, 3, [2], [3], 2):
        monkeypatch.setattr(eval(owner, scope), "gain", gain, raising=False)
        digests.append(digest_of(f"{setup}def f(x): return {read}"))
    assert len(set(digests)) == 4
    assert digests[0] == digests[-1]


def test_a_logger_that_is_looked_up_as_the_code_runs_is_not_accounted_for():
    with pytest.raises(Unaccounted, match="the level of a logger"):
        digest_of("import logging\ndef f(x): return x * logging.getLogger().level")


def test_a_default_that_comes_first_is_not_taken_for_the_variable():
    with pytest.raises(Unaccounted, match="getenv"):
        digest_of("import os\ndef f(): return os.getenv(default='1', key='POWER')")


def test_a_module_that_is_passed_on_is_not_accounted_for():
    with pytest.raises(Unaccounted, match="user_helpers as a value"):
        digest_of("def f(name): return hasattr(helpers, name)")


def test_what_the_code_does_not_name_does_not_count():
    source = "import logging\nlog = logging.getLogger('a')\n{}\ndef f(x): log.info(helpers.n)"
    assert digest_of(source.format("helpers.n = 1")) == digest_of(
        source.format("helpers.n = 1; helpers.other = 2; unused = 3; logging.getLogger('b')")
    )


def test_a_triton_kernels_options_count(triton):
    import triton

    def kernel(pointer, size):
        pass

    def tuned(warps, **options):
        return triton.autotune([triton.Config({}, warps)], key=[], **options)(triton.jit(kernel))

    def variants():
        return [
            triton.jit(kernel),
            triton.jit(kernel, do_not_specialize=["size"]),
            tuned(4),
            tuned(8),
            tuned(4, reset_to_zero=["pointer"]),
            tuned(4, restore_value=["pointer"]),
        ]

    digests = [fingerprint(variant) for variant in variants()]
    assert len(set(digests)) == len(digests)
    assert digests == [fingerprint(variant) for variant in variants()]


def test_a_pybind11_function_of_torchs_is_no_user_code():
    assert not libraries.has_user_code(torch._C._log_api_usage_once)
