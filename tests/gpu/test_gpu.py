"""`make test-gpu`: each case on one empty machine, then on a second."""

import pytest

import cachekit
from tests.helpers import graph_counts

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def torch(need):
    import torch

    need("gpu", torch.cuda.is_available())
    return torch


# The kind of entry that must serve the second machine, and whether the first must have benchmarked.
CASES = {
    "pointwise": ("fx", False),
    "reduction": ("fx", False),
    "matmul": ("fx", False),
    "training": ("fx", False),
    "reduce-overhead": ("fx", False),
    "max-autotune": ("best_config", True),
    "multi_kernel": ("multi_kernel", True),
    "user kernel": ("kernel", True),
    "triton.autotune": ("triton_autotune", True),
    "memory pool": ("kernel", False),
}


@pytest.mark.parametrize("case", CASES)
def test_a_second_machine_builds_and_benchmarks_nothing(machine, case):
    kind, tunes = CASES[case]
    first = machine().play("on_gpu", case)
    assert any(run.startswith("ptxas") for run in first.compiler_runs)
    assert first.report["benchmarks"] or not tunes

    second = machine().play("on_gpu", case)
    assert second.compiler_runs == [] and second.report["benchmarks"] == 0
    assert second.count(kind, "hits") > 0 and second.warnings == []
    assert case == "memory pool" or graph_counts(second)[2] == 0


@pytest.mark.parametrize("case", ["reduction", "training", "multi_kernel", "user kernel"])
def test_with_traces_a_second_machine_traces_nothing(machine, case):
    first, second = (machine(CACHEKIT_TRACES=1).play("on_gpu", case) for _ in range(2))
    assert first.report["calls_traced"] > 0 == second.report["calls_traced"]
    assert second.compiler_runs == second.warnings == [] and second.report["benchmarks"] == 0


def test_with_traces_cuda_graphs_are_refused_and_the_other_layers_serve(machine):
    _, second = (machine(CACHEKIT_TRACES=1).play("on_gpu", "reduce-overhead") for _ in range(2))
    assert second.count("trace", "skip_reasons") == {"cuda_graphs": 1}
    assert second.compiler_runs == second.warnings == [] and graph_counts(second)[2] == 0


def test_a_second_rank_runs_no_ptxas(machine, torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    machine().play("on_gpu", "pointwise", "cuda:0")
    assert machine().play("on_gpu", "pointwise", "cuda:1").compiler_runs == []


def test_device_properties_travel_and_cuda_handles_do_not(torch):
    properties = torch.cuda.get_device_properties(0)
    copy = cachekit.loads(cachekit.dumps(properties))
    assert (copy.name, copy.major) == (properties.name, properties.major)
    for handle in (torch.cuda.Stream(), torch.cuda.Event(), torch.cuda.MemPool()):
        with pytest.raises(cachekit.Refused, match="means nothing in another process"):
            cachekit.dumps([handle])
