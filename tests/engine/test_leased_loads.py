"""Leases on binaries and measurements, and the budget that all of a graph's waits share."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachekit import Stage
from cachekit.engine import leased_loads, leases
from scripts.redis_server import wait_until
from tests.helpers import FILES, counters, key_of, save


def held_by_another(server, cache, name):
    key = key_of(cache, name)
    server.client().set(key.hint("lease"), "another", px=70_000)
    return key


@pytest.mark.parametrize("store", ["directory", "redis-server"])
def test_of_many_that_measure_together_all_take_the_first_result(store, request, new_cache, said):
    url = request.getfixturevalue("server").url if store != "directory" else None
    waiting = []

    def measure(cache, number):
        key = key_of(cache)
        with cache.leases.scope():
            if theirs := leased_loads.load_measurement(cache.session, key, dict, Stage.TUNING):
                return theirs["winner"]
            wait_until(lambda: waiting.extend(said()) or waiting)
            cache.save(key, lambda: {"winner": b"%d" % number}, 1.0)
            return b"%d" % number

    caches = [new_cache(url, timeout=60) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(measure, caches, range(6)))) == 1
    assert sorted(counters(cache)["hits"] for cache in caches) == [0, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("expect_miss", [False, True])
def test_a_build_that_is_taken_is_put_off_and_not_counted(server, new_cache, said, expect_miss):
    cache = new_cache(server.url, wait="1d")
    taken = held_by_another(server, cache, "taken")
    with cache.leases.scope(blocking=False), cache.leases.scope():
        with pytest.raises(leases.LeaseBusy):
            leased_loads.load_binary(cache.session, taken, dict, expect_miss=expect_miss)
        assert counters(cache)["misses"] == 0 and said() == []
        save(new_cache(server.url), "taken")
        assert (
            leased_loads.load_binary(cache.session, taken, dict, expect_miss=expect_miss) == FILES
        )


def test_an_expected_miss_takes_its_lease_beside_its_lookup(server, new_cache, monkeypatch):
    cache, ask, askers = new_cache(server.url), leases.LeaseManager.request, []

    def noting(*args, **kwargs):
        askers.append(threading.current_thread())
        return ask(*args, **kwargs)

    monkeypatch.setattr(leases.LeaseManager, "request", noting)
    with cache.leases.scope():
        assert (
            leased_loads.load_binary(cache.session, key_of(cache), dict, expect_miss=True) is None
        )
        assert server.client().exists(key_of(cache).hint("lease"))
    assert len(askers) == 1 and threading.current_thread() not in askers


def test_a_result_that_lands_between_the_look_and_a_late_lease_is_found(
    server, new_cache, monkeypatch
):
    cache, ask, has_looked = new_cache(server.url), leases.LeaseManager.request, threading.Event()
    read = cache.session.tiers.remote.read

    def read_and_tell(*args, **kwargs):
        found = read(*args, **kwargs)
        has_looked.set()
        return found

    def late(*args, **kwargs):
        has_looked.wait(60)
        save(new_cache(server.url))
        return ask(*args, **kwargs)

    monkeypatch.setattr(leased_loads, "_NEARBY_SECONDS", 60)
    monkeypatch.setattr(cache.session.tiers.remote, "read", read_and_tell)
    monkeypatch.setattr(leases.LeaseManager, "request", late)
    with cache.leases.scope():
        assert (
            leased_loads.load_measurement(cache.session, key_of(cache), dict, Stage.TUNING) == FILES
        )


def test_threads_build_side_by_side(server, new_cache):
    cache, both = new_cache(server.url), threading.Barrier(2, timeout=60)

    def build(name):
        with cache.leases.scope():
            leased_loads.load_binary(cache.session, key_of(cache, name), dict, expect_miss=False)
            both.wait()
            return server.client().exists(key_of(cache, name).hint("lease"))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(build, "ab")) == [1, 1]


def test_all_the_waits_of_a_graph_share_one_budget(server, new_cache, monkeypatch):
    cache, deadlines = new_cache(server.url, wait="8m"), []

    def outwait(name, me, holder, give_up):
        deadlines.append(give_up)
        return "the next holder"

    monkeypatch.setattr(cache.leases, "_wait_for_release", outwait)
    for _ in range(2):
        with cache.leases.scope():
            for stage in Stage:
                key = held_by_another(server, cache, stage.name)
                with cache.leases.scope():
                    cache.leases.wait_or_acquire(key, lambda: None, stage=stage, holders=1)
    first, second = set(deadlines[: len(Stage)]), set(deadlines[len(Stage) :])
    assert len(first) == len(second) == 1 and first != second


def test_a_process_that_has_waited_in_vain_does_not_at_once_wait_again(
    server, new_cache, monkeypatch
):
    cache, waits = new_cache(server.url, wait="8m"), []
    monkeypatch.setattr(cache.leases, "_wait_for_release", lambda *_: waits.append(1) or "another")
    for name in "ab":
        with cache.leases.scope():
            leased_loads.load_measurement(
                cache, held_by_another(server, cache, name), dict, Stage.TUNING
            )
    assert waits == [1]


def test_a_benchmark_that_needs_the_ranks_that_wait_for_it_loses_its_lease(
    server, new_cache, monkeypatch
):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.4)
    monkeypatch.setattr(leases, "STALLED_TUNING_SECONDS", 0.2)
    collective = threading.Barrier(3, timeout=60)

    def tune(cache):
        with cache.leases.scope():
            assert (
                leased_loads.load_measurement(cache.session, key_of(cache), dict, Stage.TUNING)
                is None
            )
            return collective.wait()

    with ThreadPoolExecutor(3) as pool:
        ranks = [new_cache(server.url, wait="1d", timeout=60) for _ in range(3)]
        assert sorted(pool.map(tune, ranks)) == [0, 1, 2]
