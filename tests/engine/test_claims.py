"""The one operation that looks up or builds: its key, its lease, its gate and its counts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cachekit
from cachekit import Kind, LeaseBusy, NotWarm, Refused, Stage
from cachekit.admin.inspection import recent_misses
from cachekit.admin.target import Target
from cachekit.engine import leases
from scripts.redis_server import wait_until
from tests.helpers import FILES, counters, key_of

BINARY = Kind("binary", ("host",))


def claim_of(cache, name="example", kind=BINARY, restore=dict, **more):
    return cache.claim(kind, name, lambda: [name], restore, **more)


def get_or_build(cache, *arguments, snapshot=lambda: FILES, **more):
    with claim_of(cache, *arguments, **more) as claim:
        if not claim.hit:
            claim.store(snapshot)
    cache.flush()
    return claim.hit


def held_by_another(server, cache, name):
    key = claim_of(cache, name).key
    server.client().set(key.hint("lease"), "another", px=70_000)
    return key


def expecting_a_miss(cache):
    assert not claim_of(cache, "something else").load()
    return cache


def refuse(*_):
    raise Refused("not this one")


@pytest.mark.parametrize("store", ["directory", "redis-server", "s3"])
def test_of_many_that_measure_together_all_take_the_first_result(store, store_url, new_cache, said):
    waiting, url = [], store_url(store)

    def measure(cache, number):
        with claim_of(cache, kind=Kind("timing", (), Stage.TUNING)) as claim:
            if claim.hit:
                return claim.value["winner"]
            wait_until(lambda: waiting.extend(said()) or waiting)
            claim.store(lambda: {"winner": b"%d" % number})
            return b"%d" % number

    caches = [new_cache(url, timeout=60) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(measure, caches, range(6)))) == 1
    counts = sorted((counters(cache)["hits"], counters(cache)["misses"]) for cache in caches)
    assert counts == [(0, 1), *[(1, 0)] * 5]


def test_a_look_counts_no_miss_and_the_work_after_it_counts_one(new_cache):
    claim = claim_of(cache := new_cache())
    assert not claim.load() and counters(cache)["misses"] == 0
    assert not claim.begin() and counters(cache)["miss_reasons"] == {"absent": 1}


@pytest.mark.parametrize(
    ("restore", "reason", "warnings"), [(refuse, "guard_failed", 0), (int, "unloadable", 1)]
)
def test_an_entry_that_does_not_restore_is_built_again(new_cache, said, restore, reason, warnings):
    get_or_build(new_cache())
    assert not get_or_build(cache := new_cache(), restore=restore)
    assert counters(cache)["miss_reasons"] == {reason: 1} and counters(cache)["uploads"] == 1
    assert len(said()) == warnings


def test_a_miss_is_explained_by_the_fact_that_changed(new_cache, tmp_path):
    get_or_build(new_cache(), facts={"flags": "-O2"})
    assert not get_or_build(new_cache(), facts={"flags": "-O3"})
    assert recent_misses(Target.open(str(tmp_path / "store")), 1)[0].causes() == [
        "flags: -O2 -> -O3"
    ]


def test_a_kind_must_say_what_it_depends_on_and_a_wrong_topic_shares_nothing(new_cache, said):
    with pytest.raises(TypeError, match="depends_on"):
        Kind("binary")
    assert not get_or_build(cache := new_cache(), kind=Kind("binary", ("hots",)))
    assert counters(cache)["uploads"] == 0 and "no plugin knows the topic 'hots'" in said()[0]


def test_a_key_of_an_undeclared_kind_has_the_hosts_facts_and_its_save_fails_the_gate(new_cache):
    cache = new_cache(require_warm=True)
    assert {"cpu_flags", "python_abi", "libc"} <= set(key_of(cache).facts)
    with pytest.raises(NotWarm, match="example"):
        cache.save(key_of(cache), lambda: FILES, 1.0)


class SwitchedOff:
    @cachekit.hookimpl
    def cachekit_switched_off(self):
        return True


def test_with_caches_switched_off_nothing_is_loaded_or_stored(new_cache):
    get_or_build(new_cache())
    cache = new_cache(extra_plugins=[SwitchedOff()])
    assert not get_or_build(cache) and key_of(cache) is None
    assert counters(cache)["bypass_reasons"] == {"switched_off": 1}
    assert counters(cache)["uploads"] == 0


def test_the_gate_tolerates_only_the_reasons_that_are_named(new_cache):
    gated = {"require_warm": True, "extra_plugins": [SwitchedOff()]}
    assert not get_or_build(new_cache(tolerate="Switched-Off, uncacheable", **gated))
    with pytest.raises(NotWarm, match=r"cache switches is off \[switched_off\]"):
        get_or_build(new_cache(tolerate="uncacheable", **gated))
    with pytest.raises(cachekit.SettingsError, match="'absent' is not one of"):
        new_cache(tolerate="absent")


def test_a_reason_that_comes_out_after_the_work_is_judged_then(new_cache):
    cache = new_cache(require_warm=True, tolerate="refused")
    assert not get_or_build(cache, snapshot=refuse)
    assert cache.session.reporter.run.gate_failures == []
    with pytest.raises(NotWarm, match=r"\[absent\]"):
        get_or_build(cache)


def test_the_gates_error_survives_a_handler_and_frees_the_lease(server, new_cache):
    cache = new_cache(server.url, require_warm=True)
    with pytest.raises(NotWarm), cache.gate.enforced(), pytest.raises(NotWarm):
        get_or_build(cache)
    assert cache.flush() and server.client().keys("*:lease:*") == []


@pytest.mark.parametrize("prepare", [lambda cache: cache, expecting_a_miss])
def test_a_build_that_is_taken_is_put_off_and_not_counted(server, new_cache, said, prepare):
    cache = prepare(new_cache(server.url, wait="1d"))
    held_by_another(server, cache, "taken")
    with cache.leases.scope(blocking=False):
        with pytest.raises(LeaseBusy):
            get_or_build(cache, "taken")
        assert counters(cache)["misses"] == 0 and said() == []
        get_or_build(new_cache(server.url, wait=0), "taken")
        assert get_or_build(cache, "taken")


def test_an_expected_miss_takes_its_lease_beside_its_lookup(server, new_cache, monkeypatch):
    cache, ask, askers = expecting_a_miss(new_cache(server.url)), leases.LeaseManager.request, []

    def noting(*args, **kwargs):
        askers.append(threading.current_thread())
        return ask(*args, **kwargs)

    monkeypatch.setattr(leases.LeaseManager, "request", noting)
    with claim_of(cache) as claim:
        assert server.client().exists(claim.key.hint("lease"))
    assert len(askers) == 1 and threading.current_thread() not in askers


def test_a_result_that_lands_between_the_look_and_a_late_lease_is_found(
    server, new_cache, monkeypatch
):
    cache, has_looked = expecting_a_miss(new_cache(server.url)), threading.Event()
    read, ask = cache.session.tiers.remote.read, cache.leases.request

    def read_and_tell(*args, **kwargs):
        found = read(*args, **kwargs)
        has_looked.set()
        return found

    def late(*args, **kwargs):
        has_looked.wait(60)
        get_or_build(new_cache(server.url, wait=0))
        return ask(*args, **kwargs)

    monkeypatch.setattr(leases, "_NEARBY_SECONDS", 60)
    monkeypatch.setattr(cache.session.tiers.remote, "read", read_and_tell)
    monkeypatch.setattr(cache.leases, "request", late)
    with claim_of(cache) as claim:
        assert claim.value == FILES and not cache.leases.holds_any()


def test_threads_build_side_by_side(server, new_cache):
    cache, both = new_cache(server.url), threading.Barrier(2, timeout=60)

    def build(name):
        with claim_of(cache, name) as claim:
            both.wait()
            return server.client().exists(claim.key.hint("lease"))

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
        held_by_another(server, cache, name)
        get_or_build(cache, name)
    assert waits == [1]
