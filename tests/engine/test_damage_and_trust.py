import msgpack
import pytest

import cachekit
from cachekit.format import entry
from cachekit.format.header import make_header
from tests.helpers import FILES, counters, key_of, load, load_variant, save, save_variant

SECRET, OTHER_SECRET = "the fleet's own secret", "another fleet's secret"

DAMAGE = {
    "cut": ("damaged", lambda redis, key, _: redis.set(key, redis.get(key)[:-9])),
    "emptied": ("damaged", lambda redis, key, _: redis.set(key, b"")),
    "flipped": (
        "damaged",
        lambda redis, key, _: redis.setbit(key, 3000, 1 - redis.getbit(key, 3000)),
    ),
    "swapped": ("wrong_key", lambda redis, key, other: redis.set(key, redis.get(other))),
    "wrong type": ("damaged", lambda redis, key, _: (redis.delete(key), redis.rpush(key, "x"))),
    "newer": ("newer_format", lambda redis, key, _: redis.set(key, msgpack.packb({"format": 2}))),
    "huge": ("damaged", lambda redis, key, _: redis.setrange(key, 300_000_000, b"x")),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_counted_miss_and_the_next_compile_repairs_it(damage, server, new_cache, said):
    reason, inflict = DAMAGE[damage]
    writer = new_cache(server.url)
    save(writer), save(writer, "other")
    inflict(server.client(), str(key_of(writer)), str(key_of(writer, "other")))

    with pytest.raises(cachekit.CachekitError, match=reason):
        load(new_cache(server.url, strict=True))
    cache = new_cache(server.url)
    assert load(cache) is None
    assert counters(cache)["miss_reasons"] == {reason: 1}
    (warning,) = said()
    assert reason in warning
    assert save(cache) and load(new_cache(server.url)) == FILES


@pytest.mark.parametrize("damage", ["nowhere", "another graph", "a path", "wrong type"])
def test_a_false_index_is_a_miss_and_the_next_compile_repairs_it(damage, server, new_cache):
    cache, redis = new_cache(server.url), server.client()
    key, other = key_of(cache), key_of(cache, "other").for_guards("x > 1")
    cache.save(other, lambda: {"guards": b"x > 1"}, 1.0)
    cache.flush()
    if damage == "wrong type":
        redis.set(key.index, "text")
    else:
        members = {"nowhere": "0" * 16, "another graph": other.variant, "a path": f"../{other}"}
        redis.zadd(key.index, {members[damage]: 1, b"\xff": 2})
    if damage == "another graph":
        redis.copy(str(other), str(key.with_suffix(other.variant)))

    reader = new_cache(server.url)
    assert load_variant(reader, "x > 1") is None and counters(reader)["misses"] == 1
    assert save_variant(reader, "x > 1") and load_variant(new_cache(server.url), "x > 1")


def test_a_damaged_local_copy_is_fetched_again(new_cache, tmp_path):
    cache = new_cache()
    save(cache)
    (copy,) = tmp_path.glob("disk0/cachekit/*/*+default+test+*")
    copy.write_bytes(copy.read_bytes()[:-1] + b"?")
    assert load(cache) == FILES
    assert cache.session.tiers.decode(key_of(cache), copy.read_bytes()).files == FILES


def test_signers_neither_read_nor_displace_each_other(new_cache):
    secrets = {"none": None, "ours": SECRET, "theirs": OTHER_SECRET}
    for name, secret in secrets.items():
        cache = new_cache(secret=secret)
        assert load(cache) is None
        save(cache, files={name: b""})
    assert [list(load(new_cache(secret=s))) for s in secrets.values()] == [[n] for n in secrets]


@pytest.mark.parametrize("signed_with", [None, OTHER_SECRET.encode()])
@pytest.mark.parametrize("where", ["store", "local disk"])
def test_a_forgery_under_the_right_key_is_never_opened(signed_with, where, server, new_cache):
    cache = new_cache(server.url, secret=SECRET)
    key = key_of(cache)
    forged = entry.encode(make_header(str(key), "test", "example"), FILES, signed_with, 10**6)
    if where == "store":
        server.client().set(str(key), forged)
    else:
        cache.session.tiers.local().put(key, forged, built_here=True)
    opened = []
    assert cache.load(key, opened.append) is None and opened == []
    assert counters(cache)["miss_reasons"] == {"bad_signature": 1}

    cache.touch(key), cache.flush()  # Whatever the hints say, it is not passed on or signed either.
    assert server.client().get(str(key)) == (forged if where == "store" else None)


def test_no_entry_holds_the_secret(new_cache, tmp_path):
    save(new_cache(secret=SECRET))
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and not any(SECRET.encode() in path.read_bytes() for path in files)


def test_read_only_mode_sends_no_write_of_any_kind(server, new_cache, said):
    writer, redis = new_cache(server.url, ttl="1h"), server.client()
    save(writer), save_variant(writer, "x > 1")
    redis.execute_command("ACL", "SETUSER", "reader", "on", ">pw", "~cachekit:*", "+@read")
    redis.config_resetstat()

    reader = new_cache(f"redis://reader:pw@127.0.0.1:{server.port}", mode="read-only")
    for _ in range(2):  # From the store, then from the local copy.
        assert load(reader) and load_variant(reader, "x > 1")
    save(reader, "new")
    reader.close()

    sent = {name.removeprefix("cmdstat_") for name in redis.info("commandstats")}
    assert {name for name in sent if "config" not in name} == {
        *("auth", "exists", "strlen", "getrange", "zrevrange")
    }
    assert counters(reader)["skip_reasons"] == {"read_only": 1} and said() == []


def test_read_only_mode_leaves_a_directory_untouched(new_cache, tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in (tmp_path / "store").rglob("*")}

    save(new_cache())
    before = state()
    reader = new_cache(mode="read-only")
    assert load(reader) and save(reader, "new")
    assert state() == before
