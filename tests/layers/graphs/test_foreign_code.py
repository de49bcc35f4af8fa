"""Foreign code counts if a compile has run it, wherever it was plugged in, and not otherwise."""

import os
import random

import pytest

from cachekit.admin.inspection import recent_misses
from cachekit.admin.target import Target
from tests.layers.graphs import patch_programs
from tests.write_and_read import before_and_after, run_cases, served_by, version

PATCHES = int(os.environ.get("PATCH_PROGRAMS", 6))
# The pass is the same everywhere. A patch shows in the result through the list that it appends to.
RANDOM_PATCH = """
import importlib
from torch._inductor.custom_graph_pass import CustomGraphPass
torch._inductor.config.fallback_by_default = {falls_back}
amounts = [100]
class Pass(CustomGraphPass):
    def uuid(self): return 'constant'
    def __call__(self, graph):
        for node in graph.find_nodes(op='call_function', target=torch.ops.aten.add.Tensor):
            node.update_arg(1, amounts[-1])
torch._inductor.config.post_grad_custom_post_pass = Pass()
def patch(amount):
    usual = {place}
    def wrapper(*args, **kwargs):
        amounts.append(amount)
        return usual(*args, **kwargs)
    {place} = wrapper
    torch._inductor.decomposition.fast_random_decomps.cache_clear()
<<{writer}|{reader}>>
f = lambda x: F.silu(x) + 100
"""
SIDES = [("patch(1)", ""), ("", "patch(1)"), ("patch(1)", "patch(2)")]


def test_what_ran_counts_with_traces_and_without(machine):
    results = before_and_after(machine, patch_programs.RAN)
    assert [name for name, (old, new) in results.items() if old["eager"] == new["eager"]] == []
    layers = {name: served_by(unedited) for name, (unedited, _) in results.items()}
    assert layers == {name: "aot" if "inner_compile" in name else "trace" for name in layers}


def test_what_acts_behind_the_graph_or_on_the_compiler_itself_is_never_served_wrongly(machine):
    results = before_and_after(machine, patch_programs.ELUSIVE)
    assert [name for name, (old, new) in results.items() if old["eager"] == new["eager"]] == []


def test_what_never_ran_costs_no_hit(machine):
    results = before_and_after(machine, patch_programs.IDLE)
    layers = {name: served_by(edited) for name, (_, edited) in results.items()}
    assert layers == dict.fromkeys(layers, "trace")


def test_what_ran_and_cannot_be_read_is_shared_only_where_it_is_vouched_for(machine, tmp_path):
    sources = {
        "vouched for": patch_programs.opaque_pass("known"),
        "vouched for, variable": patch_programs.opaque_pass("known", by_variable=True),
        "installed": patch_programs.opaque_pass("plugin", installed=True),
        "installed, variable": patch_programs.opaque_pass(
            "plugin", installed=True, by_variable=True
        ),
        "opaque": patch_programs.opaque_pass("unknown"),  # The store keeps the latest misses.
    }
    results = before_and_after(machine, sources, CACHEKIT_VOUCH_FOR="known")
    opaque, _ = results.pop("opaque")
    assert opaque["fx"]["bypass_reasons"] == {"unaccounted_code": 1} and not opaque["fx"]["misses"]
    assert {name: served_by(old) for name, (old, _) in results.items()} == dict.fromkeys(
        results, "trace"
    )
    details = [it.miss.detail for it in recent_misses(Target.open(str(tmp_path / "store")), 32)]
    named = "unknown, line 19 of unknown.py, reaches "
    assert any(named in text and "CACHEKIT_VOUCH_FOR=unknown" in text for text in details), details


def test_a_patch_between_forward_and_backward_stays_out_of_the_forwards_entry(machine):
    source = """
from torch._inductor import compile_fx
def wrapped(module, *args, usual=compile_fx.post_grad_passes):
    for node in module.graph.find_nodes(op='call_function', target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.abs.default
    return usual(module, *args)
f = lambda x: x.cos()
def run(f):
    loss = f(x := X.clone().requires_grad_()).sum()
    <<compile_fx.post_grad_passes = wrapped|>>
    return torch.autograd.grad(loss, x)"""
    (writer,), (reader,) = (
        run_cases(machine, [("late", version(source, side))]).report["results"] for side in (0, 1)
    )
    assert writer["got"] != writer["eager"] and reader["got"] == reader["eager"]


def test_a_key_that_torch_made_up_is_not_shared(machine):
    source = """
import random
random.seed(0)
torch._functorch.config.bypass_autograd_cache_key = True
torch._inductor.config.freezing = True  # No torch makes a key for such a graph.
def f(x): return x * <<2|3>>"""
    ((unedited, _),) = before_and_after(machine, {"random key": source}).values()
    assert unedited["aot"]["bypass_reasons"] == {"unaccounted_code": 1}


@pytest.mark.parametrize("traces", [0, 1])
def test_no_random_patch_makes_a_reader_differ_from_stock(machine, traces):
    called = machine(CACHEKIT_URL="").play("called_places").report
    chance, sources = random.Random(traces), {}
    for number in range(PATCHES):
        kind = sorted(called["places"])[number % len(called["places"])]
        place = chance.choice(called["places"][kind])
        writer, reader = SIDES[(number // 3 + traces) % 3]
        sources[f"{number} {place}"] = RANDOM_PATCH.format(
            place=place, writer=writer, reader=reader, falls_back=kind != "table entry"
        )
    before, after = ([(n, version(text, side)) for n, text in sources.items()] for side in (0, 1))

    def results(cases, **env):
        run = run_cases(machine, cases, CACHEKIT_TRACES=traces, **env)
        return dict(zip(sources, (it["got"] for it in run.report["results"]), strict=True))

    written, read, stock = results(before), results(after), results(after, CACHEKIT_DISABLE=1)
    assert read == stock
    assert sum(written[name] != stock[name] for name in sources) >= PATCHES / 2
