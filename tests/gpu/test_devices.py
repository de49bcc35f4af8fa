"""Ranks on different GPUs of the same kind."""

import pytest

from tests.gpu.runs import builds, counts, launches
from tests.gpu.test_hits import GROUPS


@pytest.mark.parametrize("traces", [0, 1])
def test_a_result_is_on_the_current_device_and_no_other_is_opened(two_gpu_machine, traces):
    for device, is_stored in [(0, False), (1, False), (1, True)]:
        run = two_gpu_machine(CACHEKIT_TRACES=traces).play("current_device", device)
        assert run.report["devices"] == [device] * 4
        assert set(run.report["contexts"]) <= {device}
        assert run.count("aot", "hits") == 4 * is_stored
        assert (run.report["traced"] == 0) == bool(is_stored and traces)


def test_a_second_device_builds_and_benchmarks_nothing(two_gpu_machine):
    first, second = (two_gpu_machine(DEVICE=n).play("on_gpu", *GROUPS["tuned"]) for n in "01")
    assert builds(second) == second.warnings == [] and counts(second, "timings") == {}
    assert launches(second, without=["device"]) == launches(first, without=["device"])
    assert set(second.report["contexts"]) <= {1}


def test_with_compile_on_one_rank_a_graph_serves_every_device(two_gpu_machine):
    if not hasattr(pytest.importorskip("torch.compiler.config"), "compile_on_one_rank"):
        pytest.skip("this torch has no compile_on_one_rank")
    cases = ["one rank", "one rank, CUDA graphs"]
    first, second = (two_gpu_machine(DEVICE=n).play("on_gpu", *cases) for n in "01")
    assert counts(second, "graphs compiled") == {"one rank, CUDA graphs": 1}
    assert builds(second) == second.warnings == [] and set(second.report["contexts"]) <= {1}
    assert launches(second, without=["device"]) == launches(first, without=["device"])


def test_another_model_of_gpu_takes_nothing(null_machine):
    null_machine(devices="90").play("on_gpu", "pointwise")
    other = null_machine(devices="80").play("on_gpu", "pointwise")
    assert builds(other) and counts(other, "timings") and other.warnings == []
