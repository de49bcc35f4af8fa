"""Real models, each on two empty machines. `make bench` runs more, and larger."""

import pytest

from scripts.redis_server import free_port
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


def test_ddp_is_right_by_a_refusal_or_without_its_splitting_by_a_hit(machine, tmp_path):
    a, b, c, d, e = (tmp_path / name for name in "abcde")
    steps = [f"{a},{b}", f"{a},{b}", f"{c},{d},whole", f"{c},{e},whole"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    ranks = machine(CACHEKIT_URL="", CACHEKIT_TRACES=1, GLOO_SOCKET_IFNAME="lo")
    run = ranks.run([*torchrun, *address, "ddp.py", *steps])
    assert run.report["fx_hits"] == [[0, 0], [2, 2], [0, 0], [2, 0]]
    assert run.report["traced"] == [[True, True]] * 3 + [[False, True]]
    assert run.report["refusals"][1].keys() >= {"distributed"} and run.warnings == []
