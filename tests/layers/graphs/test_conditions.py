"""A writer runs each program. A reader with empty folders runs it as it was, and then edited."""

import os

import pytest

from tests.layers.graphs import generated_rules, graph_programs
from tests.write_and_read import before_and_after, served_by

SEEDS = range(int(os.environ.get("GRAPH_PROGRAMS", len(generated_rules.CONTAINERS))))


def assert_each_edit_counts(results):
    assert [name for name, (old, new) in results.items() if old["eager"] == new["eager"]] == []


@pytest.mark.parametrize("group", ["CONDITIONS", "RULES", "RANKS"])
def test_an_edit_gives_its_own_result_and_the_safest_layer_serves(machine, group):
    cases = getattr(graph_programs, group)
    sources = {name: source for name, (_, source) in cases.items()}
    results = before_and_after(machine, sources, CACHEKIT_TRACES=0)
    assert_each_edit_counts(results)
    for name, (layer, _) in cases.items():
        unedited = results[name][0]
        if layer is None:
            assert unedited["fx"]["bypass_reasons"] == {"unaccounted_code": 1}, name
        else:  # A newer torch may get an entry right at a higher layer.
            assert served_by(unedited) in ("aot", layer), (name, unedited)
        if group == "RULES" and layer == "fx":
            assert unedited["aot"]["bypass_reasons"] == {"unaccounted_code": 1}, name


def test_what_does_not_read_the_rank_is_compiled_once_for_all(machine):
    ordinary = {"ordinary op": graph_programs.RULES["ordinary rule"][1].replace("|3", "|2")}
    results = before_and_after(machine, graph_programs.FOR_ALL_RANKS | ordinary)
    for name, (_, other_rank) in results.items():
        assert served_by(other_rank) == "trace" and other_rank["fx"]["hits"], name


def test_generated_rules_are_never_served_stale(machine):
    results = before_and_after(machine, {f"seed {n}": generated_rules.program(n) for n in SEEDS})
    assert_each_edit_counts(results)
    layers = [served_by(unedited) for unedited, _ in results.values()]
    assert None not in layers and {"trace", "fx"} <= set(layers)


def test_a_constant_that_shares_its_memory_with_an_array_is_not_stored(machine):
    source = """
import numpy
TABLE = numpy.zeros((3, 4), 'float32')
g = torch.compiler.allow_in_graph(lambda x: x + torch.as_tensor(TABLE))
f = lambda x: g(x)
def run(f):
    f(X)
    TABLE[:] = 5
    return f(X)"""
    ((unedited, _),) = before_and_after(machine, {"array": source}, CACHEKIT_TRACES=0).values()
    assert unedited["fx"]["bypass_reasons"] == {"unaccounted_code": 1}
