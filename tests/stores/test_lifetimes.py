"""Each entry has its own lifetime, and nothing that another job or a command does shortens it."""

import os
import re
import time

import pytest

from cachekit.admin import doctor
from cachekit.admin.target import Target
from tests.helpers import FILES, key_of, load, load_variant, save, save_variant

DAY = 86400


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


def let_days_pass(folder, days):
    for path in folder.rglob("*"):
        earlier = path.stat().st_mtime - days * DAY
        if path.name.startswith(".cachekit-meta-"):  # It holds the times of uses.
            path.write_bytes(re.sub(rb"\d{10}\.\d+", b"%f" % earlier, path.read_bytes()))
        os.utime(path, (0, earlier))
    size = (folder / ".cachekit-size").read_text().split()[0]
    (folder / ".cachekit-size").write_text(f"{size} 0")


def records(folder):
    return list(folder.glob("*/.cachekit-meta-*"))


def stored(new_cache, *names):
    return [name for name in names if load(new_cache(mode="read-only"), name)]


def test_each_entry_expires_by_its_own_lifetime(new_cache, folder):
    lifetimes = ("1h", "7d", "30d", "never")
    for ttl in lifetimes:
        save(new_cache(ttl=ttl), ttl)
    save_variant(new_cache(ttl="never"), "x > 1")
    let_days_pass(folder, 3)
    save(new_cache(ttl="1h"), "another team's")
    assert stored(new_cache, *lifetimes) == ["7d", "30d", "never"]
    let_days_pass(folder, 400)
    save(new_cache(ttl="never"), "a later one")
    assert stored(new_cache, *lifetimes) == ["never"]
    assert load_variant(new_cache(mode="read-only"), "x > 1") == "x > 1"
    left = "".join(record.read_text() for record in records(folder))
    assert not any(key_of(new_cache(), ttl).digest in left for ttl in lifetimes[:3])


def test_doctor_deletes_nothing_whatever_its_own_settings(new_cache, folder, monkeypatch):
    save(new_cache(ttl="never"))
    let_days_pass(folder, 400)
    monkeypatch.setenv("CACHEKIT_TTL", "1s")
    monkeypatch.setenv("CACHEKIT_MAX_DIRECTORY_SIZE", "10B")
    before = set(folder.glob("*/*"))
    checks = doctor.examine(str(folder), None)[1]
    assert ("rights", "ok") in [(check.name, check.status) for check in checks]
    assert set(folder.glob("*/*")) == before


@pytest.mark.parametrize("use", [load, save])
@pytest.mark.parametrize(("first", "second"), [("30d", "1h"), ("1h", "30d"), ("1h", "never")])
def test_the_longest_lifetime_that_a_job_asked_for_counts(new_cache, folder, use, first, second):
    save(new_cache(ttl=first))
    later = new_cache(ttl=second)
    assert use(later) and later.flush()
    let_days_pass(folder, 20)
    save(new_cache(ttl="1h"), "other")
    assert stored(new_cache, "example") == ["example"]


@pytest.mark.parametrize(("written", "days_left"), [("never", 0), ("30d", 30), ("1h", 1)])
def test_in_redis_a_second_upload_never_shortens_a_life(server, new_cache, written, days_left):
    save(new_cache(server.url, ttl=written))
    save(second := new_cache(server.url, ttl="1d"))
    assert round(server.client().ttl(str(key_of(second))) / DAY) == days_left


@pytest.mark.parametrize("was_hit", [False, True])
@pytest.mark.parametrize(
    ("ttl", "days", "survives"),
    [("1h", 13, True), ("1h", 15, False), ("30d", 20, True), ("never", 400, True)],
)
def test_an_entry_with_no_recorded_lifetime(new_cache, folder, was_hit, ttl, days, survives):
    save(new_cache())
    for record in records(folder):
        record.unlink()
    if was_hit:
        assert load(reader := new_cache(ttl="1h")) and reader.flush()
    let_days_pass(folder, days)
    save(new_cache(ttl=ttl), "other")
    assert bool(stored(new_cache, "example")) == survives


@pytest.mark.parametrize("content", [b"", b"36", b'{"lifetimes":', b"\xff\n", b'{"a": 1}'])
def test_a_damaged_record_deletes_nothing(new_cache, folder, content):
    save(new_cache(ttl="1h"))
    for record in records(folder):
        record.write_bytes(content)
    let_days_pass(folder, 400)
    save(new_cache(), "other")
    assert stored(new_cache, "example") == ["example"]


def test_a_size_cap_that_is_not_understood_deletes_nothing(new_cache, folder, monkeypatch, said):
    save(cache := new_cache())
    (entry,) = folder.glob("*/cachekit+1+default+test+*")
    os.truncate(entry, 11 * 10**9)  # Sparse, and over the default cap.
    (folder / ".cachekit-size").write_text(f"{11 * 10**9} {int(time.time())}")
    monkeypatch.setenv("CACHEKIT_MAX_DIRECTORY_SIZE", "plenty")
    Target.open(str(folder)).store.put(str(key_of(cache, "other")), FILES["kernel.bin"], None)
    assert entry.exists() and "No size cap is applied" in said()[0]
