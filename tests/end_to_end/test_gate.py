"""The gate has one meaning: this job compiled, built and timed nothing."""

import json
import re

import pytest

from tests.cli.conftest import cli  # noqa: F401 - a fixture
from tests.helpers import SERVED

GATE = {"CACHEKIT_REQUIRE_WARM": 1, "CACHEKIT_MODE": "read-only"}


@pytest.fixture
def check(cli):  # noqa: F811
    return lambda *reports: cli("check", *reports)


@pytest.mark.parametrize("traces", [0, 1])
def test_the_gate_passes_a_warm_job_and_names_the_shape_of_a_cold_one(
    machine, tmp_path, check, traces
):
    machine(CACHEKIT_TRACES=traces).play("served", 3)
    warm = machine(CACHEKIT_TRACES=traces, CACHEKIT_REPORT=tmp_path / "run.json", **GATE)
    assert "error" not in warm.play("served", 3).report
    record = json.loads((tmp_path / "run.json").read_text())
    assert check(tmp_path / "run.json").code == 0
    assert record["misses"] == record["seconds"]["compiling"] == 0 < record["hits"]
    assert [work["reason"] for work in record["not_cached"]] == ["other_backend"] * traces

    # This job catches the error, and exits with 0.
    cold = warm.play("served", 5)
    assert check(tmp_path / "run.json").code == 1
    assert f"{SERVED} (fx) missed" in cold.report["error"]
    assert "shape: [3, 4] -> [5, 4]" in cold.report["error"] and cold.compiler_runs == []

    # The graph hits, and its binary has been evicted.
    for path in tmp_path.glob("store/*/cachekit+1+default+cpp+*"):
        path.unlink()
    evicted = machine(CACHEKIT_TRACES=traces, **GATE).play("served", 3)
    assert "(cpp) missed" in evicted.report["error"]
    assert evicted.compiler_runs == evicted.warnings == []


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"CACHEKIT_SECRET_FILE": "not mounted"}, "CACHEKIT_SECRET_FILE"),
        ({"CACHEKIT_SECRET": "short"}, "CACHEKIT_SECRET"),
        ({"CACHEKIT_MODE": "read-onyl"}, "CACHEKIT_MODE"),
        ({"CACHEKIT_DISABLE": 1}, "CACHEKIT_DISABLE is set"),
        ({"CACHEKIT_DISABLE_LAYERS": "safety"}, "the layer gate is off"),
        ({"CACHEKIT_REQUIRE_WARM": 0, "CACHEKIT_STRICT": 1, "CACHEKIT_SECRET": "short"}, "STRICT"),
    ],
)
def test_a_job_whose_cache_cannot_be_on_fails(machine, settings, cause):
    run = machine(**GATE | settings).run(["-c", "import torch._dynamo"], check=False)
    # The tests' machines collect no garbage at their exit, which Triton 3.9 reports as leaks.
    traceback = run.stderr.partition("nanobind: leaked")[0]
    assert run.returncode == 1 and cause in traceback.splitlines()[-1]
    assert "AUTOLOAD" not in run.stderr  # That would be torch's advice to do without the cache.


@pytest.mark.parametrize(
    ("way", "reason"),
    [
        ("plain", "absent"),
        ("caches disabled", "switched_off"),
        ("remote cache off", "switched_off"),
        ("graph cache off", "switched_off"),
        ("graphs layer off", "no_layer"),
        ("uncacheable", "uncacheable"),
        ("exported", "uncacheable"),
    ],
)
def test_any_compile_fails_it_and_the_error_gives_the_reason(machine, way, reason):
    off = {"CACHEKIT_DISABLE_LAYERS": "graphs"} if way == "graphs layer off" else {}
    run = machine(**GATE | off).play("gated", way)
    assert run.report["error"].endswith(f"[{reason}].")
    assert not any(" -o " in command for command in run.compiler_runs)


@pytest.mark.parametrize(("way", "reason"), [("uncacheable",) * 2, ("opaque", "unaccounted_code")])
def test_a_tolerated_graph_is_lowered_again_but_its_binaries_must_hit(machine, way, reason):
    def tolerant(named, *arguments):
        return machine(**GATE, CACHEKIT_TOLERATE=named).play("gated", *arguments).report

    # On a CPU with AMX, torch builds a probe before the first kernel.
    assert re.search(r"\((cpp|isa_probe)\) missed", tolerant(reason, way)["error"])
    machine().play("gated", way)
    assert "error" not in tolerant(reason, way)
    assert "(fx) missed" in tolerant("refused", way)["error"]
    assert "[absent]" in tolerant(reason, "plain")["error"]


def test_a_job_that_ran_without_the_cache_or_the_gate_fails_the_check(machine, tmp_path, check):
    report = tmp_path / "[reports]" / "run-{pid}.json"
    unloaded = machine(**GATE, CACHEKIT_REPORT=report, TORCH_DEVICE_BACKEND_AUTOLOAD="0")
    unloaded.run(["-c", "import torch; torch.compile(torch.sin, backend='eager')(torch.ones(1))"])
    assert check(report).code == 1 and "there is no record" in check(report).out

    (disk := machine(CACHEKIT_REPORT=report)).play("gated", "plain")
    assert check(report).code == 1 and "without CACHEKIT_REQUIRE_WARM" in check(report).out
    (record,) = report.parent.iterdir()
    record.write_text("{")
    assert check(report).code == 1 and "not the record" in check(report).out

    record.unlink()
    disk.play("gated", "disabled", CACHEKIT_REQUIRE_WARM="1")
    assert check(report).code == 1 and "turned the cache off" in check(report).out
