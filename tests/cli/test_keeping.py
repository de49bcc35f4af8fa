"""Nothing deletes an entry but its own lifetime, its owner's cap, or a command that says so."""

import math
import random

import pytest

from cachekit.admin.target import Target
from cachekit.format import hints
from tests.cli.test_commands import KINDS, most_stores
from tests.engine.test_prefetch import run_program
from tests.helpers import FILES, counters, key_of, load, save


@pytest.mark.parametrize(
    ("url", "through"),
    [*((kind, "directory") for kind in KINDS[1:]), *(("directory", kind) for kind in KINDS[1:])],
    indirect=["url"],
)
def test_a_copy_keeps_what_never_expires(url, through, store_url, new_cache, cli):
    save(cache := new_cache(url, ttl="never"), "kept"), save(new_cache(url), "usual")
    other = store_url(through)
    assert cli("copy", url, other).code == 0

    names = [str(key_of(cache, name)) for name in ("kept", "usual")]
    kept, usual = Target.open(other).store.lifetimes(names)
    assert kept == math.inf and usual <= 14 * 86400


def test_a_copy_never_shortens_a_life(url, new_cache, cli, tmp_path):
    save(cache := new_cache(url, ttl="90d"))
    cli("copy", url, tmp_path / "copy")
    assert Target.open(str(tmp_path / "copy")).store.lifetimes([str(key_of(cache))])[0] > 89 * 86400


@most_stores
def test_what_never_expires_is_not_taken_for_unused(url, new_cache, cli):
    save(new_cache(url, ttl="never"), "kept"), save(new_cache(url), "usual")
    assert "1 that never expire are spared" in cli("evict", "--unused-for", "0", "--yes").out
    assert cli("ls", "--json").names == ["kept"]
    cli("evict", "--unused-for", "0", "--include-never", "--yes")
    assert cli("ls", "--json").names == []


@pytest.mark.parametrize("url", ["directory", "redis-server", "s3"], indirect=True)
def test_the_values_of_one_label_push_out_no_other(url, new_cache, cli, monkeypatch):
    monkeypatch.setattr(hints, "MAX_LABEL_VALUES", 4)
    save(new_cache(url, labels="release=1"))
    for labels in ["release=2", *(f"job={number}" for number in range(60))]:
        job = new_cache(url, labels=labels)
        assert load(job)
        job.close()

    (row,) = cli("ls", "--json").json
    assert {"release=1", "release=2", "job=59"} <= set(row["labels"])
    assert len(row["labels"]) < 60 or url.startswith("s3:")  # A bucket's are only ever added to.
    assert cli("evict", "--label", "release=1", "--yes", "--json").json["evicted"] == []


@most_stores
@pytest.mark.parametrize("way", [("--all",), ("--older-than", "0")])
def test_manifests_go_with_their_entries(url, new_cache, cli, way):
    def manifests():
        return [name for name in Target.open(url).names() if hints.purpose_of(name) == "needs"]

    run_program(new_cache(url, ttl="never"), ["first", "second"])
    before = manifests()
    cli("evict", "--name", "first kernel", "--yes")
    assert before and sorted(manifests()) == sorted(before)
    cli("evict", *way, "--yes")
    assert manifests() == []


@pytest.mark.parametrize("kind", ["redis", "directory"])
def test_one_large_entry_does_not_empty_a_small_store(kind, start_redis, new_cache, said, tmp_path):
    limits = ("--maxmemory", "10mb", "--maxmemory-policy", "volatile-lru")
    url = start_redis(*limits).url if kind == "redis" else tmp_path / "store"
    cache = new_cache(url, max_directory_size="10MB")
    assert all(save(cache, str(number)) for number in range(20))
    assert not save(cache, "large", {"noise": random.Random(0).randbytes(12_000_000)})
    assert save(cache) and counters(cache)["skip_reasons"] == {"too_large": 1}

    reader = new_cache(url)
    assert all(load(reader, str(number)) == FILES for number in range(20))
    assert "would push out" in said()[-1]


def test_a_report_replaces_only_a_report(url, cli, tmp_path):
    (program := tmp_path / "train.py").write_text("print(1)")
    assert cli("report", program).code == 1 and program.read_text() == "print(1)"
    assert [cli("report", tmp_path / "page.html").code for _ in range(2)] == [0, 0]
