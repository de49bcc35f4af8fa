"""The ways into Inductor that serving engines use. Reports [graph hits, uploads] of each."""

import sys
import tempfile
from unittest import mock

import torch
from probe import report
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._inductor import CompiledArtifact, standalone_compile
from torch._inductor.codecache import FxGraphCache
from torch._inductor.utils import fresh_cache

import cachekit

findings = {}
x = torch.randn(8, 8)


def function(x):
    return (x.sin() + 1,)


def graph_of(function):
    graphs = []
    torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)(x)
    torch._dynamo.reset()
    return graphs[0]


def graph_stats(counter):
    kinds = cachekit.stats()["kinds"]
    return sum(kinds.get(kind, {}).get(counter, 0) for kind in ("aot", "fx"))


def record(name, action):
    torch._dynamo.reset()
    counters.clear()
    hits, uploads = graph_stats("hits"), graph_stats("uploads")
    action()
    cachekit.flush()
    findings[name] = [graph_stats("hits") - hits, graph_stats("uploads") - uploads]


def save_and_load(form):
    aot = form == "aot"
    with fresh_cache():
        artifact = standalone_compile(
            graph_of(function), [x], dynamic_shapes="from_example_inputs", aot=aot
        )
        path = f"{tempfile.mkdtemp()}/artifact"
        artifact.save(path=path, format="binary" if aot else form)
    with fresh_cache():
        loaded = CompiledArtifact.load(path=path, format="binary" if aot else form)
        torch.testing.assert_close(list(loaded(x)), list(function(x)))


class AlwaysYes:
    """As vLLM's stand-in for the shape environment."""

    guards = ()
    var_to_hint_override = None

    def evaluate_guards_expression(self, *_, **__):
        return True

    def get_pruned_guards(self, *_, **__):
        return []

    def produce_guards_expression(self, *_, **__):
        return ""


def product(x):
    return x @ x


def run_product():
    with fresh_cache():
        torch.testing.assert_close(torch.compile(product, dynamic=True)(x), product(x))


def with_faked_guards():
    with (
        mock.patch.object(FxGraphCache, "_get_shape_env", AlwaysYes),
        mock.patch.object(AOTAutogradCache, "_get_shape_env", AlwaysYes),
    ):
        run_product()


def with_skipped_guards():
    with torch._inductor.config.patch(unsafe_skip_cache_dynamic_shape_guards=True):
        run_product()


def repeated_block():
    torch.manual_seed(0)
    blocks = [torch.nn.Linear(8, 8, bias=False) for _ in range(3)]
    for size in (4, 6, 1, 9):
        got = expected = torch.randn(size, 8)
        for block in blocks:
            with torch.no_grad():
                got, expected = torch.compile(block)(got), block(expected)
        torch.testing.assert_close(got, expected)
    findings["block misses"] = counters["aot_autograd"]["autograd_cache_miss"]


if sys.argv[1] == "standalone":
    for form in ("binary", "unpacked", "aot"):
        record(form, lambda form=form: save_and_load(form))
else:
    record("faked", with_faked_guards)
    record("skipped", with_skipped_guards)
    record("ordinary", run_product)
    record("block", repeated_block)
    findings["reasons"] = cachekit.stats()["bypass_reasons"]
report(**findings)
