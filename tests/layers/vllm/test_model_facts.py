"""The state of a model, read as for vLLM, which drops Dynamo's guards. These need no vLLM."""

import sys
import types

import pytest

from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.layers.vllm.model_facts import ModelState, Traced
from cachekit_plugins.layers.vllm.tracing_notes import Compile

MODEL = """
import argparse, dataclasses, functools, os, threading, types, torch
@dataclasses.dataclass
class SpeculativeConfig:
    tokens: int = 3
    port: int = 1
def helper(x): return x
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 2)
        {setup}
    def forward(self, x): return self.linear(x) * {read}
{more}
"""
READ = {
    "dict": ("self.rope = {'factor': EDIT}", "self.rope['factor']", ""),
    "config": ("self.spec = SpeculativeConfig(EDIT)", "self.spec.tokens", ""),
    "deep": ("n = argparse.Namespace; self.a = n(b=n(c=[n(d=EDIT)]))", "self.a.b.c[0].d", ""),
    "set": ("self.kinds = {'a', EDIT}", "(2 in self.kinds)", ""),
    "private field": ("self._gain = EDIT", "self._gain", ""),
    "partial": ("self.act = functools.partial(torch.mul, other=EDIT)", "self.act(x)", ""),
    "torch's function": ("self.act = [0, 0, torch.sin, torch.cos][EDIT]", "self.act(x)", ""),
    "computed name": ("self.gain_1 = EDIT", "getattr(self, f'gain_{len(x)}')", ""),
    "name in a field": ("self.which, self.gain = 'gain', EDIT", "getattr(self, self.which)", ""),
    "class attribute": ("pass", "self.gain", "Net.gain = [EDIT]"),
    "global": ("pass", "GAINS[0]", "GAINS = [EDIT]"),
    "callee": ("pass", "helper(x)", "helper = lambda x: x * EDIT"),
    "hook": ("self.linear.register_forward_hook(lambda m, i, o: o * EDIT)", "1", ""),
    "shape of a weight": ("self.linear = torch.nn.Linear(2, EDIT)", "1", ""),
    "name in a tuple": (
        "self.gain = EDIT",
        "[getattr(self, it) for it in ('gain', 'training')]",
        "",
    ),
    "class pattern": (
        "self.spec = SpeculativeConfig(EDIT)",
        "helper(self.spec)",
        "def helper(spec):\n  match spec:\n    case SpeculativeConfig(found): return found",
    ),
    "variable": ("os.environ['GAIN'] = 'EDIT'", "int(os.environ['GAIN'])", ""),
}


@pytest.fixture
def state(monkeypatch):
    monkeypatch.setenv("GAIN", "")

    def read(setup, read, more="", edit=""):
        module = types.ModuleType("user_model")
        monkeypatch.setitem(sys.modules, "user_model", module)
        source = MODEL.format(setup=setup, read=read, more=more).replace("EDIT", edit)
        exec(source, vars(module))
        codes = (module.Net.forward.__code__, module.helper.__code__)
        traced = Traced.of(Compile({id(code): code for code in codes}, names={"gain_1"}))
        return ModelState(module.Net(), traced)

    return read


@pytest.mark.parametrize("name", READ)
def test_what_the_traced_code_can_reach_counts(state, name):
    written = state(*READ[name], edit="2").summary()
    assert state(*READ[name], edit="2").first_difference(written) is None
    assert state(*READ[name], edit="3").first_difference(written)


def test_a_difference_is_named(state):
    written = state(*READ["config"], edit="2").summary()
    difference = state(*READ["config"], edit="3").first_difference(written)
    assert difference == "user_model.SpeculativeConfig.tokens"


def test_weights_and_what_differs_between_replicas_do_not_count(state):
    setup = "self.spec = SpeculativeConfig(port=EDIT); self.log = open(os.devnull)"
    first, second = (state(setup, "self.spec.tokens", edit=port) for port in "12")
    assert second.first_difference(first.summary()) is None


def test_what_cannot_be_read_is_refused(state):
    with pytest.raises(Unaccounted, match=r"user_model\.Net\.counter reaches the native state"):
        state("self.counter = iter([1])", "next(self.counter)")


@pytest.mark.parametrize(
    ("setup", "read", "more", "way"),
    [
        ("self.device = torch.device('cuda:1')", "self.device", "", ""),
        ("self.at = torch.device('cpu')", "self.at", "", ""),
        ("self.at = torch.device('cuda:1')", "self.at.index", "", "user_model.Net.at"),
        ("self.at = [torch.device('cuda:1')]", "self.at[0].index", "", "user_model.Net.at"),
        ("self.name = 'device'", "getattr(x, self.name).index", "", "user_model.Net.name"),
        ("pass", "ask(None)", "ask = torch.cuda.current_stream", "a global of user_model"),
        ("pass", "ask()", "ask = torch.compiler.assume_constant_result(lambda: 1)", "a global of"),
    ],
)
def test_what_may_tell_the_index_of_the_gpu_is_named(state, setup, read, more, way):
    found = state(setup, read, more).way_to_the_gpu
    assert way in found and bool(found) is bool(way)
