"""A wrong entry can be got rid of, on every disk that has had it."""

import os
import time

import pytest

from cachekit.admin.target import Target
from cachekit.storage import revocation
from tests.cli.test_commands import every_store, most_stores
from tests.engine.test_prefetch import run_program
from tests.helpers import FILES, key_of, load, load_variant, save, save_variant
from tests.programs import round_trips

MENDED = {"kernel.bin": b"mended"}


@pytest.fixture
def start(url, new_cache, monkeypatch, tmp_path):
    """Call it with a machine's name, for a new process on that machine's disk."""

    def make(machine, store=url, **settings):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / machine))
        return new_cache(store, same_disk=True, **settings)

    return make


@pytest.fixture
def spread(start):
    """One machine has built two entries, and another has fetched them."""
    builder = start("builder", labels="release=1")
    assert save(builder, "wrong") and save(start("builder"), "sound")
    reader = start("reader", mode="read-only")
    assert load(reader, "wrong") and load(reader, "sound")
    return key_of(builder, "wrong")


@most_stores
@pytest.mark.parametrize("way", ["key", "name", "label", "all", "audit"])
def test_no_disk_serves_or_uploads_it_and_a_new_one_is_stored(spread, start, cli, way):
    if way == "audit":
        start("auditor").withdraw(spread)
    else:
        options = {"key": [spread], "name": ["--name", "WRON"], "label": ["--label", "release=1"]}
        assert cli("evict", *options.get(way, ["--all"]), "--yes").code == 0

    builder = start("builder")
    assert not builder.touch(spread) and builder.flush() and load(builder, "wrong") is None
    assert load(start("reader", mode="read-only"), "wrong") is None
    assert load(start("empty"), "wrong") is None
    assert start("reader").touch(key_of(builder, "sound")) is (way != "all")

    assert save(start("mender"), "wrong", MENDED)
    for machine in ("builder", "reader", "mender", "empty"):
        assert load(start(machine, mode="read-only"), "wrong") == MENDED


@most_stores
@pytest.mark.parametrize("way", [("--older-than", "0"), ("--unused-for", "0"), ("--to-size", "0")])
def test_evicting_by_age_or_size_only_frees_space(spread, start, cli, way):
    assert len(cli("evict", *way, "--yes", "--json").json["evicted"]) == 2
    builder = start("builder")
    assert builder.touch(spread) and builder.flush()
    assert load(start("empty"), "wrong") == FILES


def test_a_builder_that_was_running_does_not_upload_it(spread, start, cli):
    builder = start("builder")
    assert load(builder, "sound") and builder.flush()
    cli("evict", spread, "--yes")
    assert load(builder, "wrong") and builder.flush()
    assert cli("ls", "--json").names == ["sound"]


def test_what_is_built_afterwards_is_kept_like_any_entry(spread, start, cli):
    cli("evict", "--all", "--yes")
    builder = start("builder")
    assert load(builder, "wrong") is None and save(builder, "wrong", MENDED)
    cli("evict", "--older-than", "0", "--yes")
    builder = start("builder")
    assert load(builder, "wrong") == MENDED and builder.flush()
    assert cli("ls", "--json").names == ["wrong"]

    cli("evict", spread, "--yes")
    assert load(start("builder"), "wrong") is None


def test_all_covers_what_only_a_disk_still_has(spread, start, cli):
    cli("evict", "--older-than", "0", "--yes")
    assert cli("evict", "--all", "--yes").code == 0
    assert load(start("builder"), "wrong") is None


def test_one_variant_goes_and_the_others_stay(start, cli):
    builder = start("builder")
    assert save_variant(builder, "x > 1") and save_variant(builder, "x > 2")
    cli("evict", key_of(builder).for_guards("x > 1"), "--yes")
    builder = start("builder")
    assert [load_variant(builder, text) for text in ("x > 1", "x > 2")] == [None, "x > 2"]


def test_a_disk_remembers_the_marks_while_the_store_is_away(spread, start, cli):
    cli("evict", spread, "--yes")
    assert load(start("reader"), "wrong") is None
    cut_off = start("reader", store="redis://127.0.0.1:1")
    assert load(cut_off, "wrong") is None and load(cut_off, "sound") == FILES


def test_the_compilers_copy_of_what_cannot_be_stored_serves_once_it_is_made_anew(start, cli):
    cli("evict", "--all", "--yes")
    small = start("builder", max_entry_size="10kB")
    assert not small.touch(key_of(small))
    save(small, files={"noise": os.urandom(20_000)})
    assert start("builder").touch(key_of(small))


def test_a_slow_clock_does_not_weaken_a_mark(spread, start, cli, monkeypatch):
    cli("evict", spread, "--yes")
    builder = start("builder")
    assert load(builder, "wrong") is None and save(builder, "wrong")
    with monkeypatch.context() as late:
        late.setattr(time, "time", lambda now=time.time: now() - 86400)
        cli("evict", spread, "--yes")
    assert load(start("builder"), "wrong") is None


@every_store
def test_the_marks_are_bounded_and_still_hold(url, spread, start, cli, monkeypatch):
    monkeypatch.setattr(revocation, "MOST_MARKS", 3)
    cli("evict", spread, "--yes")
    for number in range(5):
        other = start("other")
        assert save(other, str(number))
        cli("evict", key_of(other, str(number)), "--yes")

    assert len(revocation.read(Target.open(url).store, "default")) <= 3
    builder = start("builder")
    assert load(builder, "wrong") is None and load(builder, "sound") == FILES


@pytest.mark.parametrize(("machine", "count"), [("empty", 2), ("builder", 1)])
def test_the_marks_cost_a_warm_start_no_round_trip(start, cli, machine, count):
    cli("evict", "--all", "--yes")
    run_program(start("builder"), ["graph"])
    with round_trips.of_readers() as trips:
        assert all(run_program(start(machine), ["graph"]))
    assert len(trips) == count


@most_stores
def test_operators_see_what_the_audit_has_found(start, cli, tmp_path):
    auditor = start("auditor")
    auditor.report_fault("audit", "fx", "the entry of <f> differs", reason="differs")
    auditor.close()

    (run,) = cli("runs", "--json").json
    assert "1 wrong" in cli("runs").out and "<f> differs" in cli("runs", run["id"]).out
    assert "Findings of the audit: 1" in cli("stats").out
    assert cli("stats", "--json", "--since", "1h").json["audit_findings"] == 1
    assert 'findings_total{cache_namespace="default"} 1' in cli("stats", "--prometheus").out
    cli("report", tmp_path / "page.html")
    assert "&lt;f&gt; differs" in (tmp_path / "page.html").read_text()


def test_a_disk_does_not_forget_a_mark_that_the_store_has_lost(url, spread, start, cli, server):
    cli("evict", spread, "--yes")
    assert load(start("builder"), "wrong") is None
    server.client().flushall()
    builder = start("builder")
    assert not builder.touch(spread) and load(builder, "wrong") is None
    assert load(builder, "sound") and builder.flush() and cli("ls", "--json").names == ["sound"]


def test_a_copy_carries_the_marks_and_does_not_undo_them(url, spread, start, cli, tmp_path):
    mirror, successor = tmp_path / "mirror", tmp_path / "successor"
    cli("copy", url, mirror)
    cli("evict", spread, "--yes")
    cli("copy", url, successor)
    assert load(start("builder", store=successor), "wrong") is None
    cli("copy", url, mirror)  # It now has the mark, and still has the entry.

    assert "has revoked it" in cli("copy", mirror, url).err and cli("ls", "--json").names == [
        "sound"
    ]
    assert cli("copy", mirror, url, "--include-revoked").code == 0
    assert save(start("mender"), "wrong", MENDED) and cli("copy", url, successor).code == 0
    assert load(start("empty", store=successor), "wrong") == MENDED
    assert cli("copy", mirror, url).code == 0 and load(start("new"), "wrong") == MENDED


def test_a_process_from_before_does_not_pass_its_copy_for_a_newer_one(spread, start, cli):
    earlier = start("shared")
    with earlier.lookup("test") as lookup:
        assert lookup.find(spread)
        cli("evict", "--all", "--yes")
        later = start("shared")
        assert load(later, "wrong") is None and save(later, "wrong", MENDED)
    assert load(start("shared"), "wrong") == MENDED


def test_a_full_server_can_be_emptied(url, spread, start, cli, server):
    assert save(start("other"), "large", {"noise": os.urandom(3_000_000)})
    admin = server.client()
    admin.config_set("maxmemory", admin.info()["used_memory"] - 1_000_000)
    refused = cli("evict", spread, "--yes")
    assert refused.code == 3 and "disks may still serve" in refused.err
    assert cli("evict", "--all", "--yes").code == 0 and load(start("builder"), "wrong") is None


def test_what_has_left_the_store_is_revoked_by_its_key_or_with_all(spread, start, cli):
    assert save(start("builder", namespace="a team"))
    cli("evict", "--older-than", "0", "--yes", "--all-namespaces")
    assert "revoked on disks" in cli("evict", spread).out
    assert load(start("builder"), "wrong") is None and load(start("builder"), "sound")
    other = start("other", namespace="a team")
    assert load(other, "absent") is None and other.flush()  # Its counters show the namespace.
    cli("evict", "--all", "--yes", "--all-namespaces")
    assert load(start("builder", namespace="a team")) is None


def test_a_read_only_job_keeps_what_it_builds_under_a_mark(start, cli):
    cli("evict", "--all", "--yes")
    job = start("reader", mode="read-only")
    assert load(job) is None and save(job) and load(start("reader", mode="read-only")) == FILES
