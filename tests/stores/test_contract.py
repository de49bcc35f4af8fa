"""What every store must do."""

import os
from concurrent.futures import ThreadPoolExecutor

import fakeredis
import pytest

from cachekit_plugins.stores import redis_url
from cachekit_plugins.stores.directory import DirectoryStore
from cachekit_plugins.stores.redis_store import RedisStore

A, B, C = (f"cachekit:1:default:test:{name}" for name in "abc")


@pytest.fixture(params=["directory", "fakeredis", "redis-server"])
def store(request, tmp_path):
    if request.param == "directory":
        made = DirectoryStore(str(tmp_path / "store"), max_size=10**9)
    elif request.param == "fakeredis":
        made = RedisStore(
            redis_url.RedisAddress(), fakeredis.FakeRedis(server=fakeredis.FakeServer())
        )
    else:
        made = RedisStore(redis_url.parse(request.getfixturevalue("server").url))
    yield made
    made.close()


def get(store, *keys, limit=10**8):
    return store.get(keys, limit, lambda: None)


def test_an_empty_store_has_nothing(store):
    assert get(store, A, B) == [None, None]
    assert get(store) == []
    assert store.members(A, 5) == []
    assert store.touch([A], 60) == [False]


def test_values_come_back_in_the_order_asked(store):
    store.put(A, b"\x00\xff\r\n", 60)
    store.put(C, b"", None)
    assert get(store, C, B, A) == [b"", None, b"\x00\xff\r\n"]


def test_put_replaces(store):
    store.put(A, b"a longer, older value", None)
    store.put(A, b"new", None)
    assert get(store, A) == [b"new"]


@pytest.mark.parametrize("size", [2**17 - 1, 2**17, 2**17 + 1, 2**18 + 1, 9_000_001])
def test_large_values_come_back_whole(store, size):
    first, second = os.urandom(size), os.urandom(size // 3)
    store.put(A, first, None)
    store.put(B, second, None)
    assert get(store, A, B) == [first, second]


def test_a_long_transfer_reports_progress(store):
    store.put(A, bytes(3_000_000), None)
    calls = []
    store.get([A], 10**8, lambda: calls.append(1))
    assert calls


def test_only_a_prefix_of_an_oversized_value_is_read(store):
    value = os.urandom(3_000_000)
    store.put(A, value, None)
    (found,) = get(store, A, limit=1_000_000)
    assert 0 < len(found) <= 1_000_001 and value.startswith(found)


def test_touch_tells_what_exists(store):
    store.put(A, b"1", 60)
    store.add_member(C, "m", 5, 60)
    assert store.touch([A, B, C], 60) == [True, False, True]


def test_delete_removes_values_and_sets(store):
    store.put(A, b"1", None)
    store.add_member(B, "m", 5, None)
    store.delete([A, B, C])
    assert store.touch([A, B], None) == [False, False]


def test_a_set_keeps_its_newest_members(store):
    for member in ("one", "two", "three", "one", "four"):
        store.add_member(A, member, 3, 60)
    assert store.members(A, 10) == ["four", "one", "three"]
    assert store.members(A, 1) == ["four"]


def test_members_added_at_once_all_survive(store):
    names = [f"m{number}" for number in range(24)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: store.add_member(A, name, 32, 60), names))
    assert sorted(store.members(A, 32)) == sorted(names)


def test_a_key_of_the_wrong_type_reads_as_damage_and_can_be_replaced(store):
    store.add_member(A, "m", 5, None)
    store.put(B, b"value", None)
    assert get(store, A) == [b""]
    assert store.members(B, 5) == []
    store.put(A, b"value", None)
    store.add_member(B, "m", 5, None)
    assert get(store, A) == [b"value"]
    assert store.members(B, 5) == ["m"]


def test_a_reader_never_sees_half_a_write(store):
    values = [bytes([number]) * 50_000 for number in range(4)]
    store.put(A, values[0], None)

    def write_and_read(value):
        store.put(A, value, None)
        return get(store, A)[0]

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, values * 15)) <= set(values)
