"""Triton's files, with real binaries for targets that need not be present."""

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


def test_it_bypasses_the_cache_when_told_to_compile(machine, fill_store):
    fill_store("hand_written", "90")
    for setting in ("TRITON_ALWAYS_COMPILE", "TORCHINDUCTOR_FORCE_DISABLE_CACHES"):
        run = machine(**{setting: 1}).play("hand_written", "90")
        assert run.report["90"]["compiled"]
        assert [run.report["cachekit"][it] for it in ("hits", "misses", "uploads")] == [0, 0, 0]
