"""The store is not blamed for time in which this process could not run."""

import contextlib
import ctypes
import os
import subprocess
import threading

import pytest

from cachekit.engine import leases
from scripts.delayed_link import DelayedLink
from scripts.faulty_link import FaultyLink
from scripts.redis_server import wait_until
from tests.helpers import FILES, counters, key_of, load, save


@contextlib.contextmanager
def busy_threads():
    def spin():
        while not stop:
            pass

    stop, threads = [], [threading.Thread(target=spin) for _ in range(4)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.append(True)
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("kind", ["directory", "redis-server"])
def test_busy_threads(store_url, new_cache, said, kind):
    save(new_cache(url := store_url(kind)))
    cache = new_cache(url, timeout=0.3, mode="read-only")
    with busy_threads():
        assert [load(cache, str(number)) for number in range(6)] == [None] * 6
        assert load(cache) == FILES
    assert said() == []


def test_a_silent_store_is_still_found_out_among_busy_threads(server, new_cache):
    with FaultyLink(server.port, "silent") as link, busy_threads():
        assert load(cache := new_cache(link.url, timeout=0.2)) is None
    assert counters(cache)["miss_reasons"] == {"store_unavailable": 1}


def hold_the_gil():
    ctypes.PyDLL(None).usleep(1_000_000)


def stop_the_process():
    subprocess.run(
        ["sh", "-c", f"kill -STOP {os.getpid()}; sleep 1; kill -CONT {os.getpid()}"], check=True
    )


@pytest.mark.parametrize("stall", [hold_the_gil, stop_the_process])
def test_a_stall_during_a_lookup_and_a_renewal(server, new_cache, said, monkeypatch, stall):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.04)  # A renewal is then always under way.
    save(new_cache(server.url))
    with DelayedLink(server.port, 0.04) as link:
        cache, found = new_cache(link.url, timeout=0.6), []
        with cache.leases.scope():
            cache.leases.try_acquire(key_of(cache, "other"), stage=0)
            before = link.reads
            reader = threading.Thread(target=lambda: found.append(load(cache)))
            reader.start()
            wait_until(lambda: link.reads > before)
            stall()
            reader.join()
        assert found == [FILES] and cache.flush() and said() == []
