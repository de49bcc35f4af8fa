"""Whole kernels, in `dumps` and in the entries that serve a changed graph."""

import shutil
from pathlib import Path

import pytest

from tests.gpu.runs import builds, counts, launches


@pytest.fixture(params=["fakeredis", "redis-server"])
def redis_url(request):
    if request.param == "redis-server":
        return request.getfixturevalue("server").url
    return request.getfixturevalue("cachekit_fakeredis")


def assert_same_kernel(original, copy, reader):
    assert original["is_elf"] and copy["locks_work"]
    assert {**copy, "paths": None} == {**original, "paths": None}
    assert all(Path(path).is_relative_to(reader.root) for path in copy["paths"])


def test_dumps_and_loads_carry_a_whole_kernel_to_another_process(null_machine, redis_url):
    writer, reader = null_machine(CACHEKIT_URL=""), null_machine(CACHEKIT_URL="")
    written = writer.play("kernel_codec", "write", redis_url).report
    shutil.rmtree(writer.root)
    run = reader.play("kernel_codec", "read", redis_url)
    assert builds(run) == [] and not writer.root.exists()
    for name in ("static", "not static", "new locks"):
        assert len(written[name]["cubins"]) == 2
        assert written[name]["static"] is (name != "not static")
        assert_same_kernel(written[name], run.report[name], reader)


@pytest.mark.parametrize(
    ("threads", "case"), [(2, "two kernels"), (1, "two kernels, no static launcher")]
)
def test_a_changed_graph_builds_only_its_new_kernel(gpu_machine, threads, case):
    writer = gpu_machine(TORCHINDUCTOR_COMPILE_THREADS=threads, START_WORKERS=threads - 1)
    first = writer.play("on_gpu", case)
    shutil.rmtree(writer.root)
    second = gpu_machine(EDITED=1).play("on_gpu", case)
    assert counts(second, "kernel hits") == {case: 1} and second.count("kernel", "misses") == 1
    assert 0 < len(builds(second)) < len(builds(first)) and second.warnings == []
    assert launches(second)[case][:1] == launches(first)[case][:1]


def test_the_driver_may_be_in_another_folder(null_machine, tmp_path):
    writer = null_machine()
    assert any(
        run.startswith("gcc") for run in writer.play("on_gpu", "triton.autotune").compiler_runs
    )
    moved = shutil.copytree(writer.env["TRITON_LIBCUDA_PATH"], tmp_path / "a b", symlinks=True)
    reader = null_machine(TRITON_LIBCUDA_PATH=moved).play("on_gpu", "triton.autotune")
    assert reader.compiler_runs == [] and reader.count("triton_module", "hits") > 0
