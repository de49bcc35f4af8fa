"""Real models, each on two empty machines. `make bench` runs more, and larger."""

import pytest

from tests.helpers import assert_warm


@pytest.mark.parametrize(
    "case", ["gpt2 training", "llama inference", "resnet inference", "bert inference"]
)
def test_an_empty_machine_traces_nothing_and_compiles_nothing(machine, case):
    if "resnet" in case:
        pytest.importorskip("torchvision")
    first, second = (
        machine(CACHEKIT_TRACES=1).play("workload", *case.split(), "--small") for _ in range(2)
    )
    assert first.report["calls_traced"] > 20 and first.warnings == []
    assert_warm(second)
    assert second.report["calls_traced"] == 0 and second.report["agrees_with_eager"]
    assert second.report["cachekit"]["misses"] == 0
