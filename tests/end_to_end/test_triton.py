"""Triton's files and whole kernels, with real binaries and no GPU."""

import importlib.util
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("triton")


def test_a_hand_written_kernel_is_built_once_for_each_target(machine):
    first = machine().play("hand_written", "90", "gfx942")
    assert len(first.compiler_runs) == 1 and first.report["gfx942"]["compiled"]

    second = machine().play("hand_written", "90", "gfx942")
    assert second.compiler_runs == []
    for target in ("90", "gfx942"):
        assert second.report[target] == {**first.report[target], "compiled": False}

    other = machine().play("hand_written", "80", "gfx90a")
    assert len(other.compiler_runs) == 1 and "sm_80" in other.compiler_runs[0]
    assert other.report["gfx90a"]["compiled"]


def test_it_stands_aside_when_told_to_compile(machine):
    machine().play("hand_written", "90")
    for setting in ("TRITON_ALWAYS_COMPILE", "TORCHINDUCTOR_FORCE_DISABLE_CACHES"):
        run = machine(**{setting: 1}).play("hand_written", "90")
        assert run.report["90"]["compiled"] and run.report["cachekit"]["kinds"] == {}


def test_the_driver_and_launcher_modules_are_built_once(machine, tmp_path):
    nvidia = Path(importlib.util.find_spec("triton").origin).parent / "backends" / "nvidia"
    header = (nvidia / "include" / "cuda.h").read_text(errors="replace")
    functions = sorted(set(re.findall(r"\b(cu[A-Z]\w+)", header)))
    runs = []
    for folder in (tmp_path / "driver a", tmp_path / "driver b"):
        folder.mkdir()
        subprocess.run(
            [
                "gcc",
                "-shared",
                "-xc",
                "-",
                "-Wl,-soname,libcuda.so.1",
                "-o",
                folder / "libcuda.so.1",
            ],
            input="".join(f"int {name}() {{ return 1; }}\n" for name in functions).encode(),
            check=True,
        )
        runs.append(machine(TRITON_LIBCUDA_PATH=folder).play("triton_driver"))
    first, second = runs
    assert len(first.compiler_runs) == len(first.report["modules"])
    assert second.compiler_runs == [] and second.report["modules"] == first.report["modules"]


@pytest.fixture(params=["fakeredis", "redis-server"])
def redis_url(request):
    if request.param == "redis-server":
        return request.getfixturevalue("server").url
    return request.getfixturevalue("cachekit_fakeredis")


def assert_same_kernel(original, copy, reader):
    assert original["is_elf"] and copy["locks_work"]
    assert {**copy, "paths": None} == {**original, "paths": None}
    assert all(Path(path).is_relative_to(reader.root) for path in copy["paths"])


def test_dumps_and_loads_carry_a_whole_kernel_to_another_process(machine, redis_url):
    writer, reader = machine(CACHEKIT_URL=""), machine(CACHEKIT_URL="")
    written = writer.play("kernel_codec", "write", redis_url).report
    shutil.rmtree(writer.root)
    run = reader.play("kernel_codec", "read", redis_url)
    assert run.compiler_runs == [] and not writer.root.exists()
    for name in ("static", "not static", "new locks"):
        assert len(written[name]["cubins"]) == 2
        assert written[name]["static"] is (name != "not static")
        assert_same_kernel(written[name], run.report[name], reader)


def kernels(machine, *options):
    return machine.play("kernel_layer", *map(json.dumps, options))


@pytest.mark.parametrize("threads", [1, 2], ids=["in-process", "from a worker"])
def test_a_changed_model_compiles_only_its_new_kernels(machine, threads):
    old = [{"factor": 2}, {"factor": 3, "static": False}]
    writer = machine(TORCHINDUCTOR_COMPILE_THREADS=threads)
    first = kernels(writer, *old)
    assert len(first.compiler_runs) == 4 and first.count("kernel", "uploads") == 2
    shutil.rmtree(writer.root)

    reader = machine(TORCHINDUCTOR_COMPILE_THREADS=threads)
    second = kernels(reader, *old, {"factor": 4})
    assert len(second.compiler_runs) == 2 and second.warnings == []
    assert second.report["bundled"] == 2
    assert (second.count("kernel", "hits"), second.count("kernel", "misses")) == (2, 1)
    for original, copy in zip(first.report["kernels"], second.report["kernels"], strict=False):
        assert_same_kernel(original, copy, reader)


def test_a_second_machine_and_a_second_rank_take_the_winners(machine):
    in_process = {"TORCHINDUCTOR_COMPILE_THREADS": 1}
    tuned = [{"factor": 2, "descent": True}, {"factor": 3, "descent": True, "static": False}]
    kernels(machine(**in_process), *({**options, "tune": 64} for options in tuned))

    on_other_gpu = [{**options, "device": 1} for options in tuned]
    run = kernels(machine(**in_process), *tuned, *on_other_gpu)
    assert run.compiler_runs == [] and run.count("kernel", "hits") == 2
    assert [kernel["devices"] for kernel in run.report["kernels"]] == [[0], [0], [1], [1]]
    for kernel in run.report["kernels"]:
        assert (kernel["blocks"], kernel["by_descent"]) == ([64], [True])


def test_kernels_in_a_bundle_are_repaired_and_tuned(machine, tmp_path):
    writer, reader = (machine(TORCHINDUCTOR_COMPILE_THREADS=1) for _ in range(2))
    first = writer.play("kernel_bundle", tmp_path / "bundle").report
    shutil.rmtree(writer.root)
    run = reader.play("kernel_bundle", tmp_path / "bundle")

    assert run.compiler_runs == [] and run.report["from_bundle"] == 2
    assert (first["picked"], run.report["picked"]) == (None, 1)
    untuned, tuned = run.report["kernels"]
    assert_same_kernel(first["kernels"][0], untuned, reader)
    assert tuned["cubins"] == first["kernels"][1]["cubins"][1:]
