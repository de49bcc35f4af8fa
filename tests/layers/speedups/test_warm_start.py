import importlib.util

from tests.helpers import assert_warm


def test_a_hit_starts_no_process_waits_for_little_and_changes_nothing_in_torch(machine, server):
    def run(url):
        return machine(forked=False, CACHEKIT_URL=url, TORCHINDUCTOR_COMPILE_THREADS=2).play(
            "warm_start"
        )

    stock, first, second = run(""), run(server.url), run(server.url)

    assert_warm(second)
    assert second.report["cachekit"]["layers_off"] == {}
    if importlib.util.find_spec("triton"):
        assert any("compile_worker" in command for command in first.report["started"])
    assert second.report["started"] == []
    # The program's manifest, and one or two rounds of entries.
    assert 2 <= second.report["round_trips"] <= 3
    assert second.report["lines_of_a_key"] >= stock.report["lines_of_a_key"] > 100
    assert second.report["our_calls_in_the_next_step"] == []
    # A miss goes back to the usual threshold, since a compile's garbage may hold large tensors.
    assert [run.report["threshold_is_raised"] for run in (stock, first, second)] == [
        False,
        False,
        True,
    ]
    assert first.report["collector_is_as_it_was"] and second.report["collector_is_as_it_was"]
    for part in ("torch_key", "resume_functions"):
        assert second.report[part] == stock.report[part] and stock.report[part], part


def test_tritons_key_is_its_own_when_a_thread_has_hashed_the_library(triton, machine):
    program = (
        "import probe, triton.runtime.cache as cache\n"
        "from cachekit_plugins.layers.speedups import triton_hash\n"
        "triton_hash.start(); (library,) = triton_hash._waiting; triton_hash.finish()\n"
        "is_cached = cache.triton_key.cache_info().currsize == 1\n"
        "is_same = cache.triton_key() == cache.triton_key.__wrapped__()\n"
        "probe.report(found=[is_cached, library._is_read, is_same, hasattr(cache, 'open')])"
    )
    assert machine(CACHEKIT_URL="").run(["-c", program]).report["found"] == [
        True,
        True,
        True,
        False,
    ]
