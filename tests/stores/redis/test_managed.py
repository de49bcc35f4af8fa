"""What a managed Redis does: failovers behind one name, idle timeouts, tokens and size limits."""

import random

import pytest

from cachekit.admin.target import Target
from cachekit_plugins.stores.redis import redis_connections
from scripts.faulty_link import FaultyLink
from scripts.redis_server import free_port
from tests.helpers import FILES, counters, key_of, load, save


def test_after_a_failover_behind_one_name_writes_reach_the_new_primary(
    start_redis, new_cache, said
):
    old, new = start_redis(), start_redis()
    with FaultyLink(old.port) as name:
        cache = new_cache(name.url)
        assert save(cache, "before")
        old.client().replicaof("127.0.0.1", free_port())
        name.server_port = new.port
        assert save(cache, "after") and said() == []
    assert load(new_cache(new.url), "after") == FILES


@pytest.mark.parametrize("silently", [False, True])
def test_a_connection_that_was_dropped_while_idle_costs_nothing(
    server, new_cache, said, monkeypatch, silently
):
    save(new_cache(server.url))
    with FaultyLink(server.port) as balancer:
        cache = new_cache(balancer.url, mode="read-only")
        assert load(cache, "absent") is None
        balancer.forget(silently=silently)
        if silently:
            monkeypatch.setattr(redis_connections, "IDLE_SECONDS", 0)
        assert load(cache) == FILES and said() == []


def test_a_token_is_read_from_its_file_at_each_connect(server, new_cache, said, tmp_path):
    def rotate(token):
        (tmp_path / "a token").write_text(f"{token}\n")
        admin.execute_command("ACL SETUSER job on resetpass ~* +@all", f">{token}")
        admin.execute_command("CLIENT KILL USER job")

    admin = server.client()
    url = f"redis://job:@127.0.0.1:{server.port}?password_file={tmp_path}/a token"
    cache = new_cache(url)
    for token in ("first", "second"):
        rotate(token)
        assert save(cache, token) and said() == []

    (tmp_path / "a token").unlink()
    assert load(new_cache(url)) is None and "password_file cannot be read" in said()[0]


@pytest.mark.parametrize("change", ["overwritten", "shortened", "evicted"])
def test_a_value_that_changes_between_two_rounds_is_not_torn(server, change):
    store, key = Target.open(server.url).store, "cachekit:1:default:test:a"
    old, new = (random.Random(seed).randbytes(1_000_000) for seed in (1, 2))
    after = {"overwritten": new, "shortened": new[:1000], "evicted": None}[change]
    store.put(key, old, None)

    def between_rounds():
        store.delete([key]) if after is None else store.put(key, after, None)

    assert store.get([key], 10**8, between_rounds) == [after]


def test_a_value_over_the_servers_limit_costs_only_itself(start_redis, new_cache, said):
    cache = new_cache(start_redis("--proto-max-bulk-len", "1mb").url)
    assert not save(cache, "large", {"noise": random.Random(0).randbytes(3_000_000)})
    assert save(cache) and cache.load(key_of(cache), dict, mutable=True) == FILES
    (warning,) = said()
    assert "proto-max-bulk-len" in warning and counters(cache)["uploads"] == 1
