"""Compile workers reach the store through their parent."""

from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError

import pytest

from cachekit.storage import relay
from tests.helpers import FILES, counters, load, save


def worker_of(parent, new_cache):
    worker = new_cache(parent.settings.url, timeout=60)
    worker.use_relay(parent.session.tiers.relay_address())
    return worker


def test_many_workers_need_few_connections(server, new_cache):
    parent, redis = new_cache(server.url), server.client()
    workers = [worker_of(parent, new_cache) for _ in range(32)]
    before = redis.info()["total_connections_received"]
    with ThreadPoolExecutor(32) as pool:
        assert all(pool.map(save, workers, map(str, range(32))))
    assert 0 < redis.info()["total_connections_received"] - before <= relay.CALLS_AT_ONCE
    assert load(worker_of(parent, new_cache), "31") == load(new_cache(server.url), "0") == FILES


def test_a_fault_of_the_store_reaches_the_worker_as_it_is(server, new_cache, said):
    save(new_cache(server.url))
    worker = worker_of(new_cache(server.url), new_cache)
    server.client().config_set("maxmemory", 1)
    assert not save(worker, "other") and "It is still read" in said()[0]
    assert load(worker) == FILES
    server.kill()
    assert load(worker, "third") is None
    assert counters(worker)["miss_reasons"] == {"store_unavailable": 1}


def test_only_its_own_workers_are_served(new_cache):
    parent = new_cache()
    stranger = relay.RelayedStore(
        parent.session.tiers.relay_address()._replace(password=b"a guess")
    )
    with pytest.raises(AuthenticationError):
        stranger.delete(["a key"])
    assert save(worker_of(parent, new_cache))
