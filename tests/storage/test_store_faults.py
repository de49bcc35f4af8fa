"""The store fails, against a real server. `scripts/store_faults.py` measures what each costs."""

import errno
import os
import random
import time

import pytest

import cachekit
from cachekit.storage import breaker, remote
from scripts import store_faults
from scripts.faulty_link import FaultyLink
from scripts.redis_server import free_port, wait_until
from tests.helpers import FILES, counters, key_of, load, save

CAUSE_AND_REMEDY = {
    "down": ("Connection refused", "that the server is running"),
    "silent": ("did not answer within", "CACHEKIT_TIMEOUT"),
    "dripping": ("did not answer within", "CACHEKIT_TIMEOUT"),
    "dripping fast": ("answer", "CACHEKIT_TIMEOUT"),
    "cut mid-reply": ("the connection failed", "that the server is running"),
    "wrong password": ("password is wrong", "Correct them in the URL"),
    "unknown name": ("does not resolve", "DNS"),
    "name server silent": ("did not answer within", "the network"),
    "out of memory": ("out of memory", "maxmemory"),
    "replica": ("read-only replica", "primary"),
    "no write rights": ("permission denied", "CACHEKIT_MODE=read-only"),
}


def assert_one_helpful_warning(lines, fault):
    (warning,) = lines
    assert all(part in warning for part in CAUSE_AND_REMEDY[fault]), warning
    assert store_faults.PASSWORD not in warning


@pytest.mark.parametrize("fault", store_faults.UNUSABLE)
def test_an_unusable_store_is_a_miss_with_one_warning(fault, server, new_cache, said):
    save(new_cache(server.url))
    with store_faults.broken(fault, server) as url:
        cache = new_cache(url, timeout=0.5)
        for number in range(20):
            assert load(cache) is None
            save(cache, f"new {number}")
        cache.close()
    assert counters(cache)["miss_reasons"] == {"store_unavailable": 20}
    assert counters(cache)["faults"] <= 2  # One for lookups and one for uploads; then no calls.
    assert_one_helpful_warning(said(), fault)


@pytest.mark.parametrize("fault", store_faults.READABLE)
def test_a_store_that_refuses_writes_is_still_read(fault, server, new_cache, said):
    save(new_cache(server.url))
    with store_faults.broken(fault, server) as url:
        cache = new_cache(url)
        assert [save(cache, f"new {number}") for number in range(3)] == [False] * 3
        assert load(cache) == FILES
    assert counters(cache)["skip_reasons"] == {"store_unavailable": 3}
    assert_one_helpful_warning(said(), fault)


@pytest.mark.parametrize("fault", [*store_faults.UNUSABLE[:2], *store_faults.READABLE])
def test_strict_mode_raises(fault, server, new_cache):
    with store_faults.broken(fault, server) as url:
        cache = new_cache(url, strict=True, timeout=0.5 if fault == "silent" else None)
        with pytest.raises(cachekit.CachekitError, match=CAUSE_AND_REMEDY[fault][0]):
            (load if fault in store_faults.UNUSABLE else save)(cache)


def test_a_lost_upload_is_reported_once_however_slowly_it_is_given_up(new_cache):
    class SlowListener:
        @cachekit.hookimpl
        def cachekit_event(self, event):
            time.sleep(0.1)

    cache = new_cache(f"127.0.0.1:{free_port()}", extra_plugins=[SlowListener()])
    assert [save(cache), cache.flush()] == [False, True]


def test_a_silent_store_is_waited_for_once(server, new_cache):
    with FaultyLink(server.port, "silent") as link:
        cache = new_cache(link.url, timeout=0.2)
        for _ in range(20):
            load(cache), save(cache, "new")
        assert link.connections == 1


def test_lookups_that_keep_missing_slowly_share_one_budget(server, new_cache, said):
    with FaultyLink(server.port, "drip", drip_seconds=0.01) as link:
        cache = new_cache(link.url, timeout=1)
        for _ in range(30):
            load(cache)
        assert counters(cache)["miss_reasons"]["store_unavailable"] > 10
        link.mode = "healthy"
        assert save(cache)  # Uploads make nobody wait, so they go on.
    assert len(said()) == 1


def test_the_exit_does_not_wait_for_a_store_that_has_proved_too_slow(server, new_cache, said):
    with FaultyLink(server.port, "drip", drip_seconds=0.01) as link:
        cache = new_cache(link.url, timeout=1, flush_timeout="1d")
        for number in range(200):
            load(cache)
            cache.save(key_of(cache, str(number)), lambda: FILES, 1.0)
        cache.close()
    assert counters(cache)["skips"] > 100 and len(said()) == 1


def test_a_store_that_falls_silent_does_not_hold_the_exit_for_the_whole_bound(
    server, new_cache, said
):
    with FaultyLink(server.port) as link:
        cache = new_cache(link.url, timeout=0.5, flush_timeout="1d")
        load(cache)
        link.mode = "silent"
        cache.save(key_of(cache), lambda: FILES, 1.0)
        cache.close()
    assert counters(cache)["skip_reasons"] == {"store_unavailable": 1}
    assert_one_helpful_warning(said(), "silent")


def test_a_write_that_closing_cuts_off_is_not_blamed_on_the_store(server, new_cache, said):
    with FaultyLink(server.port, "silent") as link:
        cache = new_cache(link.url, timeout=600, flush_timeout="1ms")
        cache.save(key_of(cache), lambda: FILES, 1.0)
        wait_until(lambda: link.connections)
        cache.close()
    wait_until(lambda: cache.session.tiers.remote.outage)
    cache.session.tiers._writer._thread.join()
    (warning,) = said()
    assert "not finished in time" in warning


def test_a_slow_but_healthy_transfer_may_outlast_the_timeout(server, new_cache, said):
    files = {"noise": random.Random(0).randbytes(3_000_000)}
    save(new_cache(server.url), files=files)
    with FaultyLink(server.port, "slow") as link:
        reader = new_cache(link.url)
        assert load(reader) == files and reader.flush()
    assert said() == []


def test_after_a_restart_the_store_is_used_again(server, new_cache, said, monkeypatch):
    monkeypatch.setattr(breaker, "FIRST_RETRY_SECONDS", 0.02)
    cache = new_cache(server.url)
    assert save(cache, "before")
    server.kill()
    assert load(cache) is None and not save(cache, "meanwhile")
    server.start()
    wait_until(lambda: not cache.session.tiers.remote.outage)
    assert save(cache, "after") and load(new_cache(server.url), "after")
    assert len(said()) == 1


def test_writes_are_tried_again_once_there_is_room(server, new_cache, monkeypatch):
    monkeypatch.setattr(remote, "_WRITE_PAUSE_SECONDS", 0.02)
    cache = new_cache(server.url)
    server.client().config_set("maxmemory", 1)
    assert not save(cache)
    server.client().config_set("maxmemory", 0)
    wait_until(lambda: save(cache))


@pytest.mark.parametrize(
    ("code", "remedy"),
    [(errno.ENOSPC, "Free some space"), (errno.EROFS, "CACHEKIT_MODE=read-only")],
)
def test_a_full_or_read_only_directory_is_still_read(
    code, remedy, new_cache, tmp_path, monkeypatch, said
):
    save(new_cache())
    replace = os.replace

    def fail_in_store(source, target):
        if target.startswith(str(tmp_path / "store")):
            raise OSError(code, os.strerror(code))
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_in_store)
    cache = new_cache()
    assert not save(cache, "new") and load(cache) == FILES
    assert not list(tmp_path.glob("store/*/.cachekit-tmp-*"))
    (warning,) = said()
    assert os.strerror(code) in warning and remedy in warning


def test_a_local_disk_that_cannot_be_written_does_not_stop_sharing(new_cache, monkeypatch, said):
    cache = new_cache()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", os.path.join(os.devnull, "folder"))
    assert save(cache) and load(cache) == FILES
    (warning,) = said()
    assert "cannot keep local copies" in warning


def test_a_bad_url_in_the_environment_is_a_miss_with_one_warning(new_cache, said):
    cache = new_cache("redis://:hunter2@cache:port")
    assert load(cache) is None and not save(cache)
    (warning,) = said()
    assert "port must be a number" in warning and "CACHEKIT_URL" in warning
    assert "hunter2" not in warning
