"""Ranks on different GPUs of the same kind."""

import pytest

from tests.gpu.runs import PLACE, builds, counts, launches


@pytest.mark.parametrize("traces", [0, 1])
def test_a_result_is_on_the_current_device_and_no_other_is_opened(two_gpu_machine, traces):
    for device, hits in [(0, 0), (1, 3), (1, 4)]:
        run = two_gpu_machine(CACHEKIT_TRACES=traces).play("current_device", device)
        assert run.report["devices"] == [device] * 4
        assert set(run.report["contexts"]) <= {device}
        assert run.count("aot", "hits") == hits  # The fourth graph has an input on GPU 0.
        assert (run.report["traced"] == 0) == bool(hits == 4 and traces)


def test_with_compile_on_one_rank_a_graph_serves_every_device(two_gpu_machine):
    if not hasattr(pytest.importorskip("torch.compiler.config"), "compile_on_one_rank"):
        pytest.skip("this torch has no compile_on_one_rank")
    cases = ["one rank", "one rank, CUDA graphs"]
    first, second = (two_gpu_machine(DEVICE=n).play("on_gpu", *cases) for n in "01")
    assert counts(second, "graphs compiled") == {}
    assert builds(second) == second.warnings == [] and set(second.report["contexts"]) <= {1}
    assert launches(second, without=PLACE) == launches(first, without=PLACE)


def test_another_model_of_gpu_takes_nothing(null_machine):
    null_machine(devices="90").play("on_gpu", "pointwise")
    other = null_machine(devices="80").play("on_gpu", "pointwise")
    assert builds(other) and counts(other, "timings") and other.warnings == []
