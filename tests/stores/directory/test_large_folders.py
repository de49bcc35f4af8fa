"""A write does a bounded amount of work, and many writes still keep the store within its cap."""

import os
import time
import types

import pytest

from cachekit import Key, digest
from cachekit_plugins.stores.directory import directory_trim
from cachekit_plugins.stores.directory.directory_store import DirectoryStore
from scripts.store_benchmark import fill_folder
from tests.engine.test_prefetch import run_program
from tests.helpers import load

DAY = 86400


def key(name):
    return str(Key("default", "test", digest(str(name))))


def exist(store, names):
    return [found is not None for found in store.peek([key(name) for name in names], 1)]


def write_until_trimmed(store, root):
    for number in range(400):
        store.put(key(f"new {number}"), b"", None)
        if not (root / ".cachekit-trim").exists():
            return number + 1
    raise AssertionError("the trim does not end")


def test_a_write_examines_few_files_and_the_next_process_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(directory_trim, "_SECONDS_PER_STEP", 60)
    fill_folder(tmp_path, map(key, range(1000)), b"old", used=time.time() - 20 * DAY)
    left = [1000]
    while left[-1]:
        DirectoryStore(str(tmp_path), max_size=10**9).put(key(f"new {len(left)}"), b"", 60)
        left.append(sum(exist(DirectoryStore(str(tmp_path), max_size=10**9), range(1000))))
        assert 0 < left[-2] - left[-1] <= directory_trim.FILES_PER_STEP


def test_a_miss_does_not_read_its_folder(tmp_path, monkeypatch):
    fill_folder(tmp_path, map(key, range(1000)), b"old", used=time.time())
    opened, real = [], os.scandir

    def unreadable(path):
        opened.append(path)
        return types.SimpleNamespace(close=real(path).close)

    with monkeypatch.context() as mount:
        mount.setattr(os, "scandir", unreadable)
        mount.delattr(os, "listdir")
        found = exist(DirectoryStore(str(tmp_path), max_size=10**9), ["absent"])
    assert found == [False] and opened


@pytest.mark.parametrize("cap", [90_000, 110_000])
def test_only_a_measured_excess_is_evicted_and_the_oldest_first(tmp_path, cap):
    for age in range(10):
        names = range(100 * age, 100 * age + 100)
        fill_folder(tmp_path, map(key, names), bytes(100), used=time.time() - (1 + age) * DAY)
    (tmp_path / ".cachekit-size").write_text(f"{10**9} {int(time.time())}")  # It is far too high.
    store = DirectoryStore(str(tmp_path), max_size=cap)
    assert write_until_trimmed(store, tmp_path) > 5

    assert all(exist(store, range(700)))
    assert sum(exist(store, range(1000))) == (720 if cap < 100_000 else 1000)


def test_an_entry_takes_two_files_in_the_store_and_in_the_local_copies(new_cache, tmp_path):
    def files(folder):
        return sum(len(names) for _, _, names in os.walk(tmp_path / folder))

    counts = []
    for graphs in (6, 12):
        cache = new_cache(tmp_path / f"store of {graphs}", labels="model=a,env=b")
        run_program(cache, [f"graph {number}" for number in range(graphs)])
        assert load(cache, "graph 0 kernel 0") and cache.flush()
        counts.append([files(f"store of {graphs}"), files(f"disk{len(counts)}")])

    # Each graph has four entries. Beside them lie the size, the counters and two manifests.
    assert counts == [[2 * 24 + 4, 2 * 24 + 1], [2 * 48 + 4, 2 * 48 + 1]]
    assert not [path for path in tmp_path.glob("store of */*/*") if path.is_dir()]
