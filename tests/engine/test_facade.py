import random
import threading
import time

import pytest

import cachekit
from cachekit.format.hints import MAX_MEMBERS
from cachekit.format.key import digest
from cachekit_plugins.stores.directory.directory_store import DirectoryStore
from tests.helpers import FILES, counters, key_of, load, load_variant, save, save_variant


def test_one_machine_saves_and_another_loads(new_cache, said):
    writer = new_cache()
    assert load(writer) is None
    assert save(writer, seconds=100)
    reader = new_cache()
    assert load(reader) == FILES

    assert counters(writer)["miss_reasons"] == {"absent": 1}
    assert counters(writer)["bytes_uploaded"] == counters(reader)["bytes_loaded"] > 0
    assert 90 < counters(reader)["seconds_saved"] < 100
    assert reader.session.reporter.counters.summary().startswith("1 hit, 0 misses, ")
    assert said() == []


def test_an_unused_cache_has_no_summary(new_cache):
    assert new_cache().session.reporter.counters.summary() is None


def test_time_saved_counts_a_graph_and_not_its_kernels_again(new_cache):
    writer = new_cache()
    save(writer, "graph", seconds=1000)
    save(writer, "kernel", seconds=600)
    reader = new_cache()
    assert reader.load(key_of(reader, "graph"), lambda _: load(reader, "kernel")) == FILES
    assert counters(reader)["hits"] == 2
    assert 900 < counters(reader)["seconds_saved"] < 1000


def test_time_saved_counts_threads_that_overlap_once(new_cache):
    writer = new_cache()
    save(writer, "a", seconds=1000)
    (thread := threading.Thread(target=lambda: save(writer, "b", seconds=1200))).start()
    thread.join()
    reader = new_cache()
    assert load(reader, "a") == load(reader, "b") == FILES
    assert 1100 < counters(reader)["seconds_saved"] < 1300


def test_parts_of_a_key_cannot_run_together():
    assert len({digest("ab", "c"), digest("a", "bc"), digest("abc"), digest("abc", "")}) == 4


@pytest.mark.parametrize("namespace", ["b", "a:test", "../a", "a*", "A"])
def test_namespaces_are_apart(new_cache, namespace):
    save(new_cache(namespace="a"))
    other = new_cache(namespace=namespace)
    assert load(other) is None
    assert save(other) and load(new_cache(namespace=namespace)) == FILES


def test_every_guard_variant_is_kept_up_to_the_cap(new_cache):
    for number in range(MAX_MEMBERS + 1):
        save_variant(new_cache(), f"size == {number}")
    reader = new_cache()
    assert load_variant(reader, "size == 1") and load_variant(reader, f"size == {MAX_MEMBERS}")
    assert load_variant(reader, "size == 0") is None
    assert counters(reader)["miss_reasons"] == {"guard_failed": 1}


def test_a_fetched_entry_is_kept_locally_and_never_uploaded(new_cache, tmp_path):
    save(new_cache())
    assert load(new_cache())
    restarted = new_cache(tmp_path / "another store", same_disk=True)
    assert load(restarted) == FILES and restarted.flush()
    assert load(new_cache(tmp_path / "another store")) is None


def test_what_was_built_for_one_store_is_uploaded_to_the_next(new_cache, tmp_path):
    first = new_cache()
    save(first)
    save_variant(first, "x > 1")
    later = new_cache(tmp_path / "another store", same_disk=True)
    assert load(later) and load_variant(later, "x > 1") and later.flush()
    reader = new_cache(tmp_path / "another store")
    assert load(reader) == FILES and load_variant(reader, "x > 1")


def test_a_mutable_entry_is_read_from_the_store(new_cache, tmp_path, monkeypatch):
    first = new_cache()
    save(first, files={"v": b"1"})
    save(new_cache(), files={"v": b"2"})
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "disk0"))
    assert first.load(key_of(first), dict, mutable=True) == {"v": b"2"}


def test_an_oversized_artifact_is_skipped_with_a_reason(new_cache, said):
    cache = new_cache(max_entry_size="100B")
    save(cache)
    assert counters(cache)["skip_reasons"] == {"too_large": 1}
    (warning,) = said()
    assert "CACHEKIT_MAX_ENTRY_SIZE" in warning


def test_text_from_a_store_cannot_drive_the_terminal(new_cache, capsys):
    def restore(_):
        raise ValueError("\x1b[2J\nforged line")

    cache = new_cache()
    save(cache)
    assert cache.load(key_of(cache), restore) is None
    assert r"\x1b[2J\nforged line" in capsys.readouterr().err


class HeldStore(DirectoryStore):
    """A directory store whose uploads wait until the test lets them through."""

    def __init__(self, root):
        super().__init__(str(root), max_size=10**9)
        self.release = threading.Event()
        self.threads = set()

    def put(self, *arguments):
        self.threads.add(threading.current_thread())
        self.release.wait()
        super().put(*arguments)

    @cachekit.hookimpl
    def cachekit_open_store(self, url):
        return self if url == "held://" else None


@pytest.fixture
def held(tmp_path):
    store = HeldStore(tmp_path / "store")
    yield store
    store.release.set()


def test_uploads_do_not_hold_up_the_compiling_thread(new_cache, held):
    cache = new_cache("held://", extra_plugins=[held], timeout=600)
    cache.save(key_of(cache), lambda: FILES, 1.0)
    assert cache.flush(0.05) is False
    held.release.set()
    assert cache.flush() is True
    assert threading.current_thread() not in held.threads
    assert load(new_cache()) == FILES


def test_the_upload_queue_is_bounded_in_bytes(new_cache, held):
    cache = new_cache("held://", extra_plugins=[held], timeout=600, max_entry_size="2MB")
    for number in range(10):
        files = {"noise": random.Random(number).randbytes(1_000_000)}
        cache.save(key_of(cache, str(number)), lambda files=files: files, 1.0)
    held.release.set()
    assert cache.flush() is False
    assert counters(cache)["skip_reasons"] == {"queue_full": 7}
    assert counters(cache)["uploads"] == 3


def test_the_exit_gives_up_on_slow_uploads_and_says_so(new_cache, held, said):
    cache = new_cache("held://", extra_plugins=[held], timeout=600, flush_timeout="50ms")
    cache.save(key_of(cache), lambda: FILES, 1.0)
    while not held.threads:
        time.sleep(0.001)
    cache.close()
    assert counters(cache)["skip_reasons"] == {"exit_timeout": 1}
    (warning,) = said()
    assert "CACHEKIT_FLUSH_TIMEOUT" in warning
