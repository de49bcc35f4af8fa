def test_a_second_machine_benchmarks_nothing(machine):
    first, second = (machine().play("tuning") for _ in range(2))
    assert first.report["gemm_benchmarks"] == 1
    assert second.report["gemm_benchmarks"] == 0
    assert (first.report["padding"], second.report["padding"]) == (None, False)
    assert second.count("timing", "hits") == 1 and second.warnings == []


def test_shape_profiles_are_shared_only_where_the_user_turned_them_on(machine):
    runs = [machine(CACHEKIT_TRACES=1).play("shape_profile", it) for it in ("on", "on", "off")]
    assert runs[0].report["traced"] and not runs[1].report["traced"]
    assert [run.report["graphs"] for run in runs] == [2, 1, 2]
    assert "pgo" not in runs[2].report["cachekit"]["kinds"]
