"""Winners that do not fit, and measurements that failed."""

from tests.gpu.runs import counts


def test_another_constexpr_is_tuned_for_itself(gpu_machine):
    runs = [gpu_machine().play("fitting", width) for width in (16, 256, 16, 256)]
    assert [run.report["tile"] for run in runs] == [256, 32, 256, 32]
    assert [run.count("triton_autotune", "hits") for run in runs] == [0, 0, 1, 1]
    assert [run.warnings for run in runs] == [[]] * 4


def test_a_winner_that_will_not_launch_is_tuned_again_and_replaced(gpu_machine):
    assert gpu_machine().play("fitting", 256, "forged").report["tile"] == 256
    healer, later = (gpu_machine().play("fitting", 256) for _ in range(2))
    assert healer.report["tile"] == later.report["tile"] == 32
    assert "OutOfResources" in healer.warnings[0]
    assert later.warnings == [] and later.count("triton_autotune", "hits") == 1


def test_a_tuning_in_which_a_benchmark_failed_is_not_shared(gpu_machine):
    assert gpu_machine().play("fitting", 16, "failing").report["tile"] == 32
    assert gpu_machine().play("fitting", 16).report["tile"] == 256


def test_nothing_that_rests_on_a_benchmark_without_memory_is_shared(gpu_machine):
    starved = gpu_machine(CACHEKIT_VOUCH_FOR="__main__")
    first = starved.play("short_of_memory", "memory", "template")
    assert first.count("fx", "skip_reasons") == {"unrecorded_condition": 1}
    assert first.count("aot", "skip_reasons") == {"unrecorded_condition": 1}
    for healthy in (gpu_machine(CACHEKIT_MODE="read-only", CACHEKIT_VOUCH_FOR="__main__"), starved):
        run = healthy.play("short_of_memory", "none", "template")
        assert run.report["tried"] == first.report["tried"] and counts(run, "graphs compiled")


def test_a_choice_that_failed_elsewhere_is_measured_here(gpu_machine):
    case = "template, no graph cache"
    runs = [gpu_machine().play("short_of_memory", how, case) for how in ("error", "none", "none")]
    first, second, third = (run.report["tried"] for run in runs)
    assert len(first) > 1 and second == first[:1] and third == []
