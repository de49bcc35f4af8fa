"""The habits of NFS and FUSE mounts, added to the calls that reach a local folder."""

import errno
import os
import time

import pytest

from cachekit_plugins.stores.directory.directory_store import DirectoryStore
from tests.helpers import FILES, key_of, load, load_variant, save, save_variant


def error(code):
    return OSError(code, os.strerror(code))


@pytest.mark.parametrize("forgets_on", ["scandir", "link"], ids=["NFS", "FUSE"])
def test_a_waiter_sees_an_entry_that_it_had_found_missing(
    new_cache, tmp_path, monkeypatch, forgets_on
):
    missing, real_open, real_forget = set(), os.open, getattr(os, forgets_on)

    def remembering_open(path, flags, *more):
        if path in missing:
            raise error(errno.ENOENT)
        try:
            return real_open(path, flags, *more)
        except FileNotFoundError:
            missing.add(path)
            raise

    def forgetting(*paths):
        # NFS forgets the names in a folder that is opened, and FUSE a name that is to be created.
        place = os.path.dirname if forgets_on == "scandir" else str
        missing.difference_update([path for path in missing if place(path) == paths[-1]])
        return real_forget(*paths)

    def waiter_finds():
        with monkeypatch.context() as mount:
            mount.setattr(os, "open", remembering_open)
            mount.setattr(os, forgets_on, forgetting)
            waiter = new_cache(mode="read-only")
            return [bool(load(waiter)), bool(load_variant(waiter, "x > 1"))]

    assert waiter_finds() == [False, False]
    save(holder := new_cache()), save_variant(holder, "x > 1")
    assert any(map(os.path.exists, missing)) and waiter_finds() == [True, True]


@pytest.mark.parametrize("call", ["open", "read", "replace"])
def test_a_stale_file_is_opened_again(new_cache, monkeypatch, said, call):
    real, seen = getattr(os, call), set()

    def stale_once(first, *more):
        subject = (
            more[0] if call == "replace" else os.fstat(first).st_ino if call == "read" else first
        )
        if subject not in seen and ".cachekit-tmp-" not in str(subject):
            seen.add(subject)
            raise error(errno.ESTALE)
        return real(first, *more)

    monkeypatch.setattr(os, call, stale_once)
    assert save(new_cache()) and load(new_cache()) == FILES
    assert seen and said() == []


@pytest.mark.parametrize("code", [errno.EPERM, errno.ENOTSUP, errno.ENOSYS])
def test_a_mount_without_chmod_utime_or_links_works(new_cache, monkeypatch, said, code):
    def refuse(*args, **kwargs):
        raise error(code)

    for name in ("chmod", "utime", "link"):
        monkeypatch.setattr(os, name, refuse)
    writer = new_cache()
    with writer.leases.scope():
        writer.leases.try_acquire(key_of(writer), stage=0)
        assert writer.leases.holds_any() and save(writer) and save_variant(writer, "x > 1")
    reader = new_cache()
    assert load(reader) and load_variant(reader, "x > 1") and reader.flush() and said() == []


def test_an_entry_in_use_stays_where_its_time_cannot_be_set(new_cache, tmp_path):
    save(cache := new_cache(ttl="1h"))
    (entry,) = tmp_path.glob("store/*/cachekit+1+default+test+*")
    os.utime(entry, (0, time.time() - 7200))
    (tmp_path / "store" / ".cachekit-size").unlink()
    DirectoryStore(str(tmp_path / "store"), max_size=10**9).put(str(key_of(cache, "new")), b"", 60)
    assert entry.exists()


def test_leases_on_a_slow_mount_do_not_make_it_count_as_degraded(new_cache, said, monkeypatch):
    def slowly(*arguments, link=os.link):
        time.sleep(0.04)
        return link(*arguments)

    monkeypatch.setattr(os, "link", slowly)
    cache = new_cache(timeout=0.5)
    for number in range(12):
        assert cache.leases.request(f"cachekit:lease{number}", "me", polling=False) == "me"
    assert said() == []
