"""What a large entry, or many of them, cost in memory and on the wire."""

import random
import subprocess
import sys
import tracemalloc

import pytest

from cachekit.engine import prefetch
from scripts.machines import PROJECT
from scripts.redis_server import wait_until
from tests.helpers import key_of, load, save


def noise(size):
    return {"noise": random.Random(0).randbytes(size)}


def peak_of(call):
    tracemalloc.start()
    try:
        assert call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["directory", "redis-server", "s3"])
def test_saving_and_loading_stay_under_three_times_an_entrys_size(store_url, new_cache, kind):
    url, files = store_url(kind), noise(size := 40_000_000)
    save(writer := new_cache(url, timeout=60), "first")  # This loads the store's libraries.
    assert size + peak_of(lambda: save(writer, files=files)) < 3 * size
    assert load(reader := new_cache(url, timeout=60), "first")
    assert peak_of(lambda: load(reader) == files) < 3 * size


@pytest.mark.parametrize("has_guards", [True, False], ids=["with guards", "of the first release"])
def test_only_the_variant_that_fits_is_fetched(server, new_cache, has_guards):
    writer, size = new_cache(server.url, timeout=60), 3_000_000
    for number in range(16):
        key = key_of(writer).for_guards(text := f"size == {number}")
        key = key if has_guards else key_of(writer).with_suffix(key.variant)
        writer.save(key, lambda text=text: {"guards": text.encode(), **noise(size)}, 1.0)
    assert writer.flush()

    def find():
        with reader.lookup("test") as lookup:
            return lookup.find_variant(
                key_of(reader),
                lambda entry: entry.files["guards"] == b"size == 0",
                may_fit="size == 0".__eq__,
            )

    reader, redis = new_cache(server.url, timeout=60), server.client()
    before = redis.info()["total_net_output_bytes"]
    assert peak_of(find) < 5 * size
    assert (redis.info()["total_net_output_bytes"] - before < 1.5 * size) == has_guards


def test_a_prefetch_keeps_its_cap_and_frees_what_nobody_claims(server, new_cache, monkeypatch):
    writer = new_cache(server.url)
    writer.session.prefetcher.start_program("a")
    writer.session.prefetcher.settle()
    for number in range(40):
        save(writer, str(number), noise(900_000 if number % 2 else 10_000))

    def held_after_a_prefetch():
        prefetcher = new_cache(server.url, max_entry_size="1MB").session.prefetcher
        prefetcher.start_program("a")
        assert peak_of(lambda: prefetcher.settle() is None) < 2_000_000
        return prefetcher._held

    assert 200_000 < sum(map(len, held_after_a_prefetch().values())) <= 1_000_000
    monkeypatch.setattr(prefetch, "_UNCLAIMED_SECONDS", 0.01)
    held = held_after_a_prefetch()
    wait_until(lambda: not held)


SHORT_OF_MEMORY = """
import os, resource, sys
from cachekit import plugin_manager
from cachekit.config import settings
from cachekit.engine.facade import CacheFacade
from tests.helpers import counters, load

chosen = settings.load({}, {"url": sys.argv[1], "timeout": 60})
cache = CacheFacade(chosen, plugin_manager.installed())
load(cache, "absent")
used = int(open("/proc/self/statm").read().split()[5]) * os.sysconf("SC_PAGE_SIZE")
resource.setrlimit(resource.RLIMIT_DATA, (used + int(sys.argv[2]),) * 2)
print(load(cache, "large"), bool(load(cache)), counters(cache)["miss_reasons"])
"""


@pytest.mark.parametrize("room", [50_000_000, 130_000_000], ids=["to fetch", "to unpack"])
@pytest.mark.parametrize("kind", ["directory", "redis-server", "s3"])
def test_too_little_memory_is_a_miss_that_says_so(
    store_url, new_cache, monkeypatch, tmp_path, kind, room
):
    writer = new_cache(url := store_url(kind), timeout=60)
    assert save(writer, "large", noise(80_000_000)) and save(writer)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "empty"))
    command = [sys.executable, "-c", SHORT_OF_MEMORY, url, str(room)]
    run = subprocess.run(command, capture_output=True, text=True, cwd=PROJECT)
    assert (run.stdout, run.stderr) == ("None True {'absent': 1, 'out_of_memory': 1}\n", "")
