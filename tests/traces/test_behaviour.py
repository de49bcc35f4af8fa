"""What a user and an operator see of the layer."""

import re

from cachekit.admin import listing
from cachekit.admin.target import Target
from tests.helpers import latest_causes
from tests.write_and_read import STALE_TRACE, run_cases, version, was_served

RECOMPILES = """
NOTES = []
f = lambda x: x.sin() * x.shape[0]
def run(f):
    results = []
    for x in (X, <<|X.double(), X[:2], torch.ones(7, 4), X>>):
        results.append(f(x))
        NOTES.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    return results"""
# The writer's trace imports `lib`. The reader's gets as far as that, and then differs.
IMPORTS = """
import lib
def f(x): return lib.g(x) if lib.USED else x.cos()
# file lib
USED = True
def g(x): return <<x * K|x.sin()>>
K = 2"""


def cases(side, **sources):
    return [(name, version(source, side)) for name, source in sources.items()]


def test_after_a_hit_or_a_miss_dynamo_goes_on_as_it_would_have(machine, tmp_path):
    sources = {"recompiles": RECOMPILES, "imports": IMPORTS}
    run_cases(machine, cases(0, **sources), CACHEKIT_LABELS="team=vision")
    without = run_cases(machine, cases(1, **sources), CACHEKIT_TRACES=0, CACHEKIT_MODE="read-only")
    reader = run_cases(machine, cases(1, **sources))
    (stock, stock_missed), (hit, missed) = without.report["results"], reader.report["results"]
    assert all(result["got"] == result["eager"] for result in (hit, missed))

    assert hit["notes"] == stock["notes"] == [1, 2, 3, 3, 3] and hit["trace"]["hits"] == 1

    def kinds_of_names(result):
        return sorted(re.sub(r"_\d.*", "", name) for name in result["made_names"])

    assert missed["trace"]["miss_reasons"] == {"changed": 1}
    assert kinds_of_names(missed) == kinds_of_names(stock_missed) != []

    target = Target.open(str(tmp_path / "store"))
    rows = listing.rows(target, listing.Selection(labels=[("team", "vision")]))
    assert {row.name for row in rows if row.kind == "trace"} == {"<lambda>", "f"}
    assert "the function g" in str(latest_causes(tmp_path / "store", kind="trace"))


def test_check_traces_anyway_and_reports_what_would_have_been_stale(machine):
    sources = {"same": "f = lambda x: x.sin()", "unseen": STALE_TRACE}
    env = {"CACHEKIT_VOUCH_FOR": "unseen"}
    run_cases(machine, cases(0, **sources), **env)
    env["CACHEKIT_TRACES"] = "check"
    run = run_cases(machine, cases(1, **sources), CACHEKIT_MODE="read-only", **env)
    same, unseen = run.report["results"]
    for result in (same, unseen):
        assert result["got"] == result["eager"] and not was_served(result)
        assert result["trace"]["bypass_reasons"] == {"checked": 1}
    assert (same["faults"], unseen["faults"]) == (0, 1)
    (warning,) = run.warnings
    assert "would have been served, but differs from a new trace in its graph" in warning

    env["CACHEKIT_STRICT"] = 1
    (strict,) = run_cases(machine, cases(1, unseen=STALE_TRACE), may_raise=True, **env).report[
        "results"
    ]
    assert "would have been served" in strict["error"]


def test_a_hit_leaves_the_process_as_a_compile_would(machine):
    writer, reader = (
        machine(forked=False, CACHEKIT_TRACES=1).play("after_a_hit") for _ in range(2)
    )
    assert (writer.report["traced"], reader.report["traced"]) == (2, 0)
    assert (
        writer.report["seen"]
        == reader.report["seen"]
        == {
            "freed": True,
            "callbacks": ["start", "end"] * 2,
            "warned": True,
            "counts": [2, 1],
            "flops": 16,
            "operator": True,
            "not imported by a compile": False,
        }
    )


def test_a_graph_that_is_never_stored_is_no_first_compile(machine):
    program = (
        "import torch, torch._inductor.config\n"
        "torch._inductor.config.fallback_by_default = True\n"
        "torch.compile(lambda x: x.sin())(torch.ones(2, requires_grad=True))"
    )
    evaluating = machine(CACHEKIT_EXPLAIN=1)
    (evaluating.root / "work" / "evaluate.py").write_text(program)
    run = evaluating.play("evaluate")
    assert "its backward did not run" in run.stderr and "first compile" not in run.stderr
    assert "1 miss, 1 bypassed (1 no backward)" in run.stderr.replace("_", " ")
