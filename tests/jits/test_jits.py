"""The JITs that CI does not install. `make test-jits` runs these.

Run one at a time: a new hard link changes a header's ctime, so a build under way is not stored.
"""

import importlib.util

import pytest

from scripts.jits.jit_machines import PACKAGES, builds, install_elsewhere, launches
from tests.helpers import evict

GATE = {"CACHEKIT_REQUIRE_WARM": "1"}
TUNERS = ("helion", "helion_search", "flashinfer_tuner")


@pytest.fixture
def empty(jit_machine, need):
    def make(job, **env):
        need("jits", all(map(importlib.util.find_spec, (*PACKAGES[job], "flashinfer"))))
        new = jit_machine(quick=False, **env)
        install_elsewhere(new, job)
        return new

    return make


@pytest.mark.parametrize(
    ("job", "backend"),
    [*((job, "") for job in PACKAGES if job not in TUNERS), ("tilelang", "cython")],
)
def test_a_second_machine_builds_nothing_and_launches_the_same(empty, job, backend):
    writer, reader = empty(job, JOB_BACKEND=backend), empty(job, JOB_BACKEND=backend, **GATE)
    first, second = writer.play("jit_job", job), reader.play("jit_job", job)
    assert builds(first) and not builds(second) and not first.warnings + second.warnings
    assert second.report["answer"] == first.report["answer"]
    assert launches(reader) == launches(writer)
    assert job == "cpu_adam" or [event for event in launches(reader) if "name" in event]
    assert "cause" not in str(launches(reader))
    assert not builds(reader.play("jit_job", job))


@pytest.mark.parametrize("job", ["sglang", "deep_gemm", "tilelang"])
def test_the_gate_the_audit_and_a_revocation(empty, job, tmp_path):
    gated = empty(job, **GATE).run(["jit_job.py", job], check=False)
    assert gated.returncode and "(native) missed" in gated.stderr and not builds(gated)
    (writer := empty(job)).play("jit_job", job)
    audit = empty(job, CACHEKIT_AUDIT="1").play("jit_job", job)
    assert builds(audit) and not audit.warnings
    assert set(audit.count("native", "bypass_reasons")) == {"audited"}
    evict(tmp_path / "store", "--kind", "native")
    assert builds(writer.play("jit_job", job))


@pytest.mark.parametrize(
    ("job", "header"),
    [
        ("sglang", "sglang/kernels/jit/csrc/elementwise/add_constant.cuh"),
        ("deep_gemm", "deep_gemm/include/cutlass/arch/barrier.h"),
        ("tilelang", "tilelang/3rdparty/../src/tl_templates/cuda/common.h"),
    ],
)
def test_an_edited_header_of_the_package_misses(empty, job, header):
    empty(job).play("jit_job", job)
    path = (reader := empty(job, **GATE)).root / "site-packages" / header
    text = path.read_text()
    path.unlink()  # It is a hard link to the installed one.
    path.write_text(f"{text}\n// edited\n")
    assert f"{header} differs" in reader.run(["jit_job.py", job], check=False).stderr


def test_flashinfer_builds_only_the_missing_of_several_modules(empty):
    program = """
import sys, probe, torch
from flashinfer.jit import core, env
specs = []
for name in sys.argv[1:]:
    (source := env.FLASHINFER_GEN_SRC_DIR / f"{name}.cu").parent.mkdir(parents=True, exist_ok=True)
    source.write_text(f"__global__ void {name}() {{}}")
    specs.append(core.gen_jit_spec(name, [source]))
core.build_jit_specs(specs)
probe.report(loaded=[bool(spec.build_and_load()) for spec in specs])
"""
    for names, hits in ((["one", "two"], 0), (["one", "three", "two"], 2), (["three"], 1)):
        run = empty("flashinfer").run(["-c", program, *names])
        linked = [it for it in builds(run) if it.endswith(".so")]
        assert run.count("native", "hits") == hits and all(run.report["loaded"])
        assert len(linked) == len(names) - hits and not run.warnings


@pytest.mark.parametrize("job", ["helion", "helion_search"])
def test_helion_tunes_once(empty, job):
    first = empty(job).play("jit_job", job)
    second = empty(job, **GATE).play("jit_job", job)
    assert second.report["answer"] == first.report["answer"] and not second.compiler_runs
    assert second.count("helion", "hits") == 1 and not second.warnings


def test_helion_never_gets_a_configuration_that_is_not_offered(empty):
    empty("helion").play("jit_job", "helion")
    other = empty("helion", JOB_BLOCKS="16 2048").play("jit_job", "helion")
    assert other.report["answer"] in ([16], [2048])


@pytest.mark.parametrize("context", ["autotune", "autotune_v2"])
def test_flashinfer_tunes_once_for_a_fleet(empty, context):
    job = "flashinfer_tuner"
    gated = empty(job, JOB_CONTEXT=context, **GATE).run(["jit_job.py", job], check=False)
    assert "job (flashinfer_tactic) missed" in gated.stderr
    fleet = [empty(job, JOB_CONTEXT=context) for _ in range(2)]
    started = [(one, one.start(["jit_job.py", job])) for one in fleet]
    runs = [one.finish(process) for one, process in started]
    runs.append(empty(job, JOB_CONTEXT=context, **GATE).play("jit_job", job))
    answers = [run.report["answer"] for run in runs]
    assert sorted(answer["has_timed"] for answer in answers) == [False, False, True]
    assert len({str(answer["winners"]) for answer in answers}) == 1
