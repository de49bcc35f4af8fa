"""Machine A compiles; machine B, with empty folders, starts warm."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from scripts.machines import PROJECT
from tests.helpers import assert_warm, graph_counts, latest_causes


def run_model(machine, *arguments):
    return machine.play("workload", *arguments, "--small")


def test_inference_with_torchs_own_defaults(machine, server):
    first = run_model(machine(quick=False, CACHEKIT_URL=server.url), "gpt2", "inference")
    second = run_model(machine(quick=False, CACHEKIT_URL=server.url), "gpt2", "inference")

    assert any("c++-header" in run for run in first.compiler_runs)
    assert_warm(second)
    assert second.report["agrees_with_eager"]
    assert second.report["cachekit"]["layers_off"] == {}
    (summary,) = second.messages
    assert " hits, 0 misses, " in summary and summary.endswith(" s saved")

    # An edit builds the one kernel that has changed: no probe, and no precompiled header.
    edited = machine(quick=False, CACHEKIT_URL=server.url)
    third = run_model(edited, "gpt2", "inference", "--edited")
    assert third.report["agrees_with_eager"]
    assert third.count("isa_probe", "hits") == first.count("isa_probe", "uploads") > 0
    assert len([run for run in third.compiler_runs if ".cpp " in run]) == 1
    assert not any("c++-header" in run for run in third.compiler_runs)


def test_a_training_step(machine):
    first = run_model(machine(), "llama", "training")
    second = run_model(machine(CACHEKIT_SUMMARY="0"), "llama", "training")
    assert first.compiler_runs
    assert_warm(second)
    assert graph_counts(second) == (1, 2, 0)
    assert second.report["agrees_with_eager"] and second.report["tensors_compared"] > 10
    assert second.messages == []


def test_every_guard_variant_survives(machine, tmp_path):
    runs = [machine().play("sizes", size) for size in (1000, 10_000, 1001, 10_001)]
    assert [graph_counts(run) for run in runs] == [(0, 0, 2), (0, 0, 2), (1, 1, 0), (1, 1, 0)]
    assert [bool(run.compiler_runs) for run in runs] == [True, True, False, False]
    (cause,) = latest_causes(tmp_path / "store")
    assert "4096" in cause and cause.endswith("fails for t0 = 10000")


def test_torchs_cache_features_keep_working(machine, tmp_path):
    archive = tmp_path / "archive"
    found = machine().play("torch_features", archive).report
    cold = {"graph_hit": False, "hits": 0, "misses": 3, "uploads": 3}
    warm = {"graph_hit": True, "hits": 3, "misses": 0, "uploads": 0}
    assert found["first"] == found["tag"] == cold
    assert found["fresh_cache"] == found["moved folder"] == warm
    assert ".so" in found["files"] and not {"fxgraph", "aotautograd"} & set(found["folders"])
    assert found["disabled"] == {"graph_hit": False, "hits": 0, "misses": 0, "uploads": 0}
    assert found["switched off"] == {"graph_hit": False, "hits": 1, "misses": 0, "uploads": 0}
    assert found["fx reasons"]["switched_off"] == 1

    # The graphs come from the archive alone, and what was only loaded is not uploaded.
    run = machine(CACHEKIT_URL=tmp_path / "empty store").play("torch_features", archive)
    assert run.report["from the archive"] == {
        "graph_hit": True,
        "hits": 0,
        "misses": 1,
        "uploads": 1,
    }


def new_environment(root, requirement):
    """A virtual environment at a new path, with links to our dependencies and its own cachekit."""
    venv.create(root)
    python = str(root / "bin" / "python")
    (packages,) = root.glob("lib/python*/site-packages")
    for item in Path(sysconfig.get_path("purelib")).iterdir():
        if "cachekit" not in item.name and item.name != "__pycache__":
            (packages / item.name).symlink_to(item)
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", requirement]
    subprocess.run([python, "-m", "pip", *install], check=True, cwd=root)
    return python


@pytest.fixture
def installed_pythons(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    for name in ("cachekit", "plugins"):
        shutil.copytree(PROJECT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(PROJECT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *command], cwd=source, check=True)
    build = ["wheel", "--quiet", "--no-deps", "--no-build-isolation", "-w", tmp_path, source]
    subprocess.run([sys.executable, "-m", "pip", *build], check=True)
    (wheel,) = tmp_path.glob("inductor_cachekit-*.whl")
    return (
        new_environment(tmp_path / "from-wheel", wheel),
        new_environment(tmp_path / "some" / "other" / "from-git", f"git+file://{source}"),
    )


def test_installed_from_a_wheel_and_from_git_in_environments_at_other_paths(
    machine, installed_pythons
):
    program = (
        "import importlib.util, cachekit, torch, pointwise, probe\n"
        "kernels = {}\n"
        "if importlib.util.find_spec('triton'):\n"
        "    import hand_written\n"
        "    kernels = {target: hand_written.build(target) for target in ('90', 'gfx942')}\n"
        "probe.report(files=[cachekit.__file__, torch.__file__], kernels=kernels)"
    )
    from_wheel, from_git = installed_pythons
    first = machine(python=from_wheel).run(["-c", program])
    reader = machine(python=from_git, CXX="/no/such/compiler")
    second = reader.run(["-c", program])

    for run, python in ((first, from_wheel), (second, from_git)):
        environment = str(Path(python).parents[1]) + os.sep
        assert all(file.startswith(environment) for file in run.report["files"])
    assert first.compiler_runs
    assert_warm(second)
    assert not any(kernel["compiled"] for kernel in second.report["kernels"].values())
