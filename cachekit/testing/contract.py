"""What every store must do, as pytest tests."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachekit.api.store import Store

A, B, C = (f"cachekit:1:default:test:{name}" for name in "abc")


def _get(store: Store, *keys: str, limit: int = 10**8) -> list[bytes | None]:
    return store.get(keys, limit, lambda: None)


def _members(store: Store, key: str, limit: int = 100) -> list[str]:
    return list(store.members([key], limit)[0])


class StoreContract:
    """Subclass it under a name that starts with `Test`, and give it an empty `store` fixture.

    Set `shared = False` for a store that keeps `Store`'s own sets, counts and leases.
    """

    shared = True

    @pytest.fixture
    def shared_store(self, store: Store) -> Store:
        if not self.shared:
            pytest.skip("this store does not promise it")
        return store

    def test_an_empty_store_has_nothing(self, store: Store) -> None:
        assert _get(store, A, B) == [None, None] and _get(store) == []
        assert store.members([A], 5) == [{}] and store.counts(A) == {}
        assert store.touch([A], 60) == [False] and store.peek([A], 1) == [None]
        assert list(store.scan("cachekit:")) == []

    def test_values_come_back_in_the_order_asked(self, store: Store) -> None:
        store.put(A, b"\x00\xff\r\n", 60)
        store.put(C, b"", None)
        assert _get(store, C, B, A) == [b"", None, b"\x00\xff\r\n"]
        assert store.peek([A, B, C], 2) == [(b"\x00\xff", 4), None, (b"", 0)]

    def test_put_replaces(self, store: Store) -> None:
        store.put(A, b"a longer, older value", None)
        store.put(A, b"new", None)
        assert _get(store, A) == [b"new"]

    @pytest.mark.parametrize("size", [2**17 - 1, 2**17, 2**17 + 1, 2**18 + 1, 9_000_001])
    def test_large_values_come_back_whole(self, store: Store, size: int) -> None:
        first, second = os.urandom(size), os.urandom(size // 3)
        store.put(A, first, None)
        store.put(B, second, None)
        assert _get(store, A, B) == [first, second]

    def test_a_long_transfer_reports_progress(self, store: Store) -> None:
        store.put(A, bytes(3_000_000), None)
        calls: list[int] = []
        store.get([A], 10**8, lambda: calls.append(1))
        assert calls

    def test_only_a_prefix_of_an_oversized_value_is_read(self, store: Store) -> None:
        value = os.urandom(3_000_000)
        store.put(A, value, None)
        (found,) = _get(store, A, limit=1_000_000)
        assert found and len(found) <= 1_000_001 and value.startswith(found)

    def test_touch_tells_what_exists_and_delete_removes_it(self, store: Store) -> None:
        store.put(A, b"1", 60)
        store.add_members({C: ["m"]}, 5, 60)
        assert store.touch([A, B, C], 60) == [True, False, True]
        store.delete([A, B, C])
        assert store.touch([A, B, C], None) == [False, False, False]

    def test_scan_finds_keys_by_their_prefix_taken_as_text(self, store: Store) -> None:
        keys = {f"{A}{number}" for number in range(50)}
        for key in (*keys, B):
            store.put(key, b"1", None)
        assert set(store.scan(A)) == keys
        assert list(store.scan("cachekit:*")) == list(store.scan("cachekit:[1]")) == []

    def test_a_set_keeps_its_newest_members_with_their_times(self, store: Store) -> None:
        for member in ("one", "two", "a:%20", "one", "four"):
            store.add_members({A: [member], B: ["x", "y"]}, 3, 60)
        assert _members(store, A) == ["four", "one", "a:%20"] and _members(store, A, 1) == ["four"]
        assert all(abs(added - time.time()) < 600 for added in store.members([B], 5)[0].values())

    def test_a_set_with_no_members_left_is_gone(self, store: Store) -> None:
        store.add_members({A: ["x", "y"], B: ["x"]}, 5, None)
        store.remove_members({A: ["x", "z"], B: ["x"], C: ["x"]})
        assert _members(store, A) == ["y"] and set(store.scan("cachekit:")) == {A}

    def test_counts_add_up(self, store: Store) -> None:
        store.add_counts(A, {"hits": 2, "seconds": 1.5}, 60)
        store.add_counts(A, {"hits": 1, "seconds": -0.25}, 60)
        assert store.counts(A) == {"hits": 3, "seconds": 1.25}

    def test_a_key_of_another_type_reads_as_nothing_and_can_be_replaced(self, store: Store) -> None:
        store.add_members({A: ["m"]}, 5, None)
        store.put(B, b"value", None)
        store.put(C, b"value", None)
        assert _get(store, A) != [None] and _members(store, B) == [] and store.counts(C) == {}
        store.put(A, b"value", None)
        store.add_members({B: ["m"]}, 5, None)
        store.add_counts(C, {"hits": 1}, None)
        assert (_get(store, A), _members(store, B)) == ([b"value"], ["m"])
        assert store.counts(C) == {"hits": 1}

    def test_a_reader_never_sees_half_a_write(self, store: Store) -> None:
        # They are large enough for a store to read them in several rounds.
        values = [bytes([number]) * 1_000_000 for number in range(24)]

        def write_and_read(value: bytes) -> int | None:
            store.put(A, value, None)
            (found,) = _get(store, A)
            return values.index(found) if found in values else None

        with ThreadPoolExecutor(4) as pool:
            assert None not in list(pool.map(write_and_read, values))

    def test_members_added_at_once_all_survive(self, shared_store: Store) -> None:
        names = [f"m{number}" for number in range(24)]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: shared_store.add_members({A: [name]}, 32, 60), names))
        assert sorted(_members(shared_store, A)) == sorted(names)

    def test_a_lease_has_one_holder_until_it_is_released(self, shared_store: Store) -> None:
        with ThreadPoolExecutor(8) as pool:
            (holder,) = set(pool.map(lambda n: shared_store.lease(A, f"h{n}", 60), range(16)))
        shared_store.release(A, "somebody-else")
        assert shared_store.lease(A, holder, 60) == shared_store.lease(A, "late", 60) == holder
        shared_store.release(A, holder)
        assert shared_store.lease(A, "late", 60) == "late"

    def test_a_lease_that_is_not_renewed_lapses(self, shared_store: Store) -> None:
        shared_store.lease(A, "dead", 0.05)
        time.sleep(0.1)
        assert shared_store.lease(A, "next", 0.05) == "next"
