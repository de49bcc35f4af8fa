import concurrent.futures
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import cachekit
from cachekit.engine import leases
from scripts.redis_server import wait_until
from tests.helpers import FILES, declaring, key_of, save
from tests.programs import round_trips


@pytest.fixture(params=["directory", "redis-server", "s3"])
def url(request, store_url):
    return store_url(request.param)


def get_or_compile(cache, compile_, name="example", stage=0):
    """As the graph layer does. All these caches share one disk, so the store alone is asked."""
    key = key_of(cache, name)
    with cache.leases.scope():
        with cache.lookup("test") as lookup:
            if cache.leases.holds_any():
                cache.leases.try_acquire(key, stage=stage)
            if not lookup.find(key, mutable=True):
                cache.leases.wait_or_acquire(
                    key, lambda: lookup.find(key, mutable=True), stage=stage, holders=2
                )
        if lookup.entry:
            return "loaded"
        compile_()
        cache.save(key, lambda: FILES, 1.0)
        return "compiled"


def holder_of(cache, name="example"):
    key = key_of(cache, name).hint("lease")
    store = cache.plugins.open_store(cache.settings.url, cache.settings)
    return (store.peek([key], 200)[0] or [None])[0]


def test_of_many_that_miss_together_one_compiles(url, new_cache, said):
    caches = [new_cache(url, timeout=60) for _ in range(8)]
    waiting = []

    def compile_():
        wait_until(lambda: waiting.extend(said()) or waiting)

    with ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(lambda cache: get_or_compile(cache, compile_), caches))
    assert sorted(outcomes) == ["compiled", *["loaded"] * 7]
    assert "waiting for" in waiting[0] and "CACHEKIT_WAIT=0" in waiting[0]
    assert all(cache.flush() for cache in caches) and holder_of(caches[0]) is None


def test_a_lease_is_renewed_while_its_holder_works_up_to_a_hard_maximum(
    url, new_cache, monkeypatch
):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.4)
    monkeypatch.setattr(leases, "LONGEST_HOLD_SECONDS", 1.0)
    renewals, ask = [], leases.LeaseManager.request
    monkeypatch.setattr(
        leases.LeaseManager, "request", lambda c, *a, **k: renewals.append(c) or ask(c, *a, **k)
    )
    stuck, other = new_cache(url), new_cache(url)
    outcomes = []

    def never_finish():
        with ThreadPoolExecutor(1) as pool:
            outcomes.append(pool.submit(get_or_compile, other, lambda: None).result())

    get_or_compile(stuck, never_finish)
    assert outcomes == ["compiled"] and renewals.count(stuck.leases) > 1


def test_a_holder_that_fails_releases_at_once(url, new_cache):
    cache = new_cache(url)

    def fail():
        assert holder_of(cache)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_or_compile(cache, fail)
    assert cache.flush() and holder_of(cache) is None


def test_a_holder_that_cannot_store_releases_at_once(server, new_cache):
    cache = new_cache(server.url)
    get_or_compile(cache, lambda: server.client().config_set("maxmemory", 1))
    assert not cache.flush() and holder_of(cache) is None


def test_the_lease_ends_only_after_the_uploads(url, new_cache):
    class Observer:
        held_at_upload = []  # noqa: RUF012

        @cachekit.hookimpl
        def cachekit_event(self, event):
            if event.type == "upload":
                self.held_at_upload.append((event.name, bool(holder_of(cache))))

    cache = new_cache(url, extra_plugins=[Observer()])
    get_or_compile(cache, lambda: cache.save(key_of(cache, "binary"), lambda: FILES, 1.0))
    cache.flush()
    assert Observer.held_at_upload == [("binary", True), ("example", True)]


def test_graphs_taken_in_opposite_orders_do_not_deadlock(url, new_cache, said):
    both_hold = threading.Barrier(2, timeout=60)

    def work(cache, first, second):
        def nested():
            both_hold.wait()
            get_or_compile(cache, both_hold.wait, second)

        return get_or_compile(cache, nested, first)

    caches = [new_cache(url, wait="1d") for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, caches, "ab", "ba")) == ["compiled"] * 2
    assert said() == []


@pytest.mark.parametrize(
    ("settings", "messages"), [({"wait": "50ms"}, 2), ({"wait": 0}, 0), ({"mode": "read-only"}, 0)]
)
def test_waiting_is_bounded_and_can_be_turned_off(url, new_cache, said, settings, messages):
    other = new_cache(url, **settings)
    outcomes = []

    def meanwhile():
        with ThreadPoolExecutor(1) as pool:
            outcomes.append(pool.submit(get_or_compile, other, lambda: None).result())

    get_or_compile(new_cache(url), meanwhile)
    assert outcomes == ["compiled"] and len(said()) == messages


def test_a_process_does_not_wait_for_itself(url, new_cache, said, monkeypatch):
    monkeypatch.setattr(leases._Held, "release", lambda self: self._ended.set())  # Still queued.
    cache = new_cache(url)
    for _ in range(2):
        with cache.leases.scope():
            cache.leases.wait_or_acquire(key_of(cache), lambda: None, stage=0, holders=1)
    assert said() == []


def test_a_later_stage_is_leased_first_and_then_looked_for_once(server, new_cache):
    cache, seen = new_cache(server.url), []

    def later_stage():
        with round_trips.of_readers() as trips:
            get_or_compile(cache, lambda: None, "later", stage=1)
        seen.append(len(trips))

    get_or_compile(cache, later_stage)
    assert seen == [2]
    assert cache.flush() and holder_of(cache, "later") is None


def test_a_later_stage_that_is_stored_is_loaded_whoever_holds_its_lease(server, new_cache, said):
    cache, outcomes = new_cache(server.url, wait="1d"), []
    save(cache, "later")
    server.client().set(key_of(cache, "later").hint("lease"), "another", px=60_000)
    get_or_compile(cache, lambda: outcomes.append(get_or_compile(cache, None, "later", stage=1)))
    assert outcomes == ["loaded"] and said() == []


@pytest.mark.parametrize(
    ("costly", "was_held", "looks"), [(True, False, 1), (False, False, 0), (False, True, 1)]
)
def test_a_second_look_follows_a_wait_or_spares_a_compile(
    server, new_cache, monkeypatch, costly, was_held, looks
):
    cache, redis, looked = new_cache(server.url), server.client(), []
    name = key_of(cache).hint("lease")
    if was_held:
        redis.set(name, "another", px=60_000)
        monkeypatch.setattr(cache.leases, "_announce", lambda *_: redis.delete(name))
    with cache.leases.scope():
        look = lambda: looked.append(True)  # noqa: E731
        cache.leases.wait_or_acquire(key_of(cache), look, stage=0, holders=1, costly=costly)
        assert holder_of(cache) not in (None, b"another")
    assert len(looked) == looks


def test_a_read_only_client_takes_no_lease(url, new_cache):
    cache, seen = new_cache(url, mode="read-only"), []
    get_or_compile(cache, lambda: seen.append(holder_of(cache)))
    assert seen == [None]


def test_a_forged_lease_that_never_ends_is_ignored(server, new_cache, said):
    cache = new_cache(server.url, wait="1d")
    save(cache, "other")
    server.client().set(key_of(cache).hint("lease"), "nobody")
    assert get_or_compile(cache, lambda: None) == "compiled" and said() == []


@pytest.mark.parametrize(("wait", "builds"), [(None, 1), (0.2, 2)])
def test_a_waiter_outlasts_a_long_build_unless_the_wait_is_set(
    new_cache, monkeypatch, said, wait, builds
):
    """The limits for a graph are cut to a fraction of the time that this build takes."""
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.4)
    monkeypatch.setattr(leases, "LONGEST_HOLD_SECONDS", 0.3)
    kind, built = cachekit.Kind("test", (), may_take_hours=True), []
    holder, waiter = (new_cache(extra_plugins=[declaring(kind)], wait=it) for it in (None, wait))
    vars(waiter.settings).update(wait=0.2)

    def build(cache, work):
        with cache.claim(kind, "long", lambda: ["long"]) as claim:
            if not claim.hit:
                built.append(work())
                claim.store(lambda: FILES)

    with ThreadPoolExecutor(1) as pool:

        def while_the_other_waits():
            other = pool.submit(build, waiter, lambda: None)
            wait_until(said)
            concurrent.futures.wait([other], timeout=1.5)

        build(holder, while_the_other_waits)
    assert len(built) == builds
