"""Processes that start together on an empty store build each binary once, and tune once."""

import itertools
import json
from collections import Counter

import pytest

from tests.gpu.runs import PLACE, builds, counts, launches


@pytest.fixture
def together(tmp_path):
    numbers = itertools.count()

    def run(machines, *cases):
        meeting = tmp_path / f"meeting{next(numbers)}"
        meeting.mkdir()
        env = {"MEETING": str(meeting), "PROCESSES": str(len(machines)), "CACHEKIT_TIMEOUT": "60"}
        started = [machine.start(["together.py", *cases], **env) for machine in machines]
        try:
            return [
                machine.finish(it, timeout=400)
                for machine, it in zip(machines, started, strict=True)
            ]
        finally:
            for process in started:
                process.kill()

    return run


def total(runs, what):
    return sum((Counter(counts(run, what)) for run in runs), Counter())


@pytest.mark.parametrize("threads", [1, 2], ids=["in-process", "workers"])
def test_two_ranks_share_the_builds_and_take_the_same_winners(
    null_machine, together, server, threads
):
    cases = ["many kernels", "max-autotune", "template", "multi_kernel"]
    pool = {"TORCHINDUCTOR_COMPILE_THREADS": threads, "START_WORKERS": threads - 1}
    # With one seed, a descent takes the same steps whoever makes it.
    pool |= {"NULLGPU_SEED": "alike"} if threads == 1 else {}
    ranks = together(
        [null_machine(CACHEKIT_URL=server.url, DEVICE=n, **pool) for n in "01"], *cases
    )
    assert launches(ranks[0], without=PLACE) == launches(ranks[1], without=PLACE)
    assert all(builds(rank) for rank in ranks)
    assert all("waiting for" in warning for rank in ranks for warning in rank.warnings)
    binaries = server.client().keys("cachekit:1:default:triton:*")
    assert sum(len(builds(rank)) for rank in ranks) <= 1.1 * len(binaries)
    if threads == 1:
        (alone,) = together([null_machine(**pool)], *cases)
        assert len(binaries) == len(builds(alone))
        assert total(ranks, "timings") == total([alone], "timings")


def test_three_machines_tune_a_kernel_once(null_machine, together, server):
    runs = together([null_machine(CACHEKIT_URL=server.url) for _ in range(3)], "triton.autotune")
    assert sorted(bool(counts(run, "timings")) for run in runs) == [False, False, True]
    assert sum(len(builds(run)) for run in runs) == 3  # One for each configuration.
    assert launches(runs[0]) == launches(runs[1]) == launches(runs[2])


def test_a_pipeline_stage_that_waits_for_its_peer_gives_up_the_graphs_lease(null_machine, tmp_path):
    earlier, later = (null_machine(CACHEKIT_REPORT=tmp_path / f"{n}.json") for n in range(2))
    blocked = later.start(["pipeline_stage.py", str(tmp_path), "later"])
    try:
        sending = earlier.start(["pipeline_stage.py", str(tmp_path), "earlier"])
        run = earlier.finish(sending, timeout=200)
        later.finish(blocked, timeout=200)
    finally:
        blocked.kill()
    assert len(run.warnings) == 1 and "waiting for" in run.warnings[0]
    assert 0 < json.loads((tmp_path / "0.json").read_text())["seconds"]["waiting"] < 30
