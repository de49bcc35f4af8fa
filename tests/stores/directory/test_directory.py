import multiprocessing
import os
import re
import stat
import time

import pytest

from cachekit import Settings, SettingsError
from cachekit_plugins.stores.directory.directory_store import DirectoryStore
from cachekit_plugins.stores.directory.directory_url import parse as parse_url
from tests.helpers import FILES, load, save

KEY = "cachekit:1:default:test:a"


def get(store, key=KEY):
    return store.get([key], 10**8, lambda: None)[0]


def modes(root):
    return {(p.is_dir(), stat.S_IMODE(p.stat().st_mode)) for p in [root, *root.rglob("*")]}


@pytest.mark.parametrize(
    ("option", "expected"),
    [("", {(True, 0o700), (False, 0o600)}), ("?umask=027", {(True, 0o750), (False, 0o640)})],
)
def test_it_is_private_unless_told_otherwise(tmp_path, option, expected):
    store = DirectoryStore(*parse_url(f"file://{tmp_path}/store{option}"), max_size=10**6)
    store.put(KEY, b"1", None)
    store.add_members({KEY + "s": ["m"]}, 5, None)
    assert modes(tmp_path / "store") == expected


def test_reading_creates_nothing(tmp_path):
    store = DirectoryStore(str(tmp_path / "store"), max_size=10**6)
    assert get(store) is None and store.members([KEY], 5) == [{}]
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("key", ["../x", "a/b", "", ".hidden", "a\0", "a\n"])
def test_a_key_cannot_leave_the_folder(tmp_path, key):
    with pytest.raises(ValueError, match="not a cachekit key"):
        DirectoryStore(str(tmp_path), max_size=10**6).put(key, b"1", None)


def write_for_ever(root, number):
    store = DirectoryStore(root, max_size=10**9)
    while True:
        store.put(KEY, bytes([number]) * 2_000_000, None)


def test_racing_and_killed_writers_leave_no_half_value(tmp_path):
    store = DirectoryStore(str(tmp_path), max_size=10**9)
    whole = {bytes([number]) * 2_000_000 for number in range(3)}
    context = multiprocessing.get_context("fork")
    writers = [context.Process(target=write_for_ever, args=(str(tmp_path), n)) for n in range(3)]
    for writer in writers:
        writer.start()
    try:
        while get(store) is None:
            time.sleep(0.01)
        assert all(get(store) in whole for _ in range(100))
    finally:
        for writer in writers:
            writer.kill()
            writer.join()
    assert get(store) in whole


def test_over_its_cap_it_drops_the_least_recently_used_and_nothing_foreign(tmp_path):
    (tmp_path / "ab").mkdir()
    (tmp_path / "ab" / "notes.txt").write_bytes(bytes(5000))
    store = DirectoryStore(str(tmp_path), max_size=4500)
    keys = [f"{KEY}{number}" for number in range(5)]
    for key in keys[:4]:
        store.put(key, bytes(1000), None)
    time.sleep(0.02)
    store.touch([keys[0]], None)
    store.put(keys[4], bytes(1000), None)
    assert store.touch(keys, None) == [True, False, False, True, True]
    assert (tmp_path / "ab" / "notes.txt").exists()


def test_what_has_not_been_used_for_its_lifetime_is_dropped(tmp_path):
    store = DirectoryStore(str(tmp_path), max_size=10**6)
    store.put(KEY, b"old", 3600)
    (path,) = tmp_path.glob("*/cachekit+*")
    os.utime(path, (0, time.time() - 7200))
    (tmp_path / ".cachekit-size").write_text("3 0")  # The last scan was long ago.
    store.put(KEY + "b", b"new", 3600)
    assert (get(store), get(store, KEY + "b")) == (None, b"new")


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("/data/my cache", "/data/my cache"),
        ("/data/a:b@c?d%20", "/data/a:b@c?d%20"),
        ("~/my cache", "/home/someone/my cache"),
        ("file:///data/my%20cache", "/data/my cache"),
        ("FILE:///data/my cache/", "/data/my cache"),
        ("file://~/cache", "/home/someone/cache"),
        ("file://localhost/data", "/data"),
        ("file:/data", "/data"),
        ("./cache", "/cache"),
        ("./localhost", "/localhost"),
    ],
)
def test_paths_as_typed(url, path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.chdir("/")
    assert parse_url(url)[0] == path


@pytest.mark.parametrize(
    "url",
    ["s3://bucket", "redis:/host", "redis:host", "pw@host", "host:port", "localhost", "10.0.0.1"],
)
def test_a_mistyped_server_is_not_taken_for_a_folder(url):
    assert parse_url(url) is None


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("my-redis", "write redis://my-redis"),
        ("redis.example.com/0", "write redis://redis.example.com/0"),
        ("None", "CACHEKIT_DISABLE=1"),
        ("true", "not a switch"),
        ("$SCRATCH/cache", "$SCRATCH was not expanded"),
        ("/data/${USER}/cache", "${USER} was not expanded"),
        ("file:///shared/$USER/cachekit", "$USER was not expanded"),
        ("{{ .Values.cacheUrl }}", "was not expanded"),
        ("<no value>", "<no value> was not expanded"),
        ("my-bucket/cachekit", "a path with /, ~, ./ or ../"),
        ("s3//bucket/x", "a URL starts like"),
        (".cache", "a path with /, ~, ./ or ../"),
        ("\u2018/mnt/cache\u2019", "is not a store"),
        ("/mnt/cache?umask=002", "write file://"),
        ("/mnt/cache # production", "no option or comment"),
        ("~nobody9/x", "no user 'nobody9'"),
    ],
)
def test_what_is_not_written_as_a_folder_is_refused_with_its_cause(url, advice):
    with pytest.raises(SettingsError, match=re.escape(advice)):
        parse_url(url)


@pytest.mark.parametrize("url", ["./my-redis", "../a b", ".", "/what?", "~/x"])
def test_a_path_is_a_folder(url, said):
    assert parse_url(url)[0] == os.path.abspath(os.path.expanduser(url)) and said() == []


@pytest.mark.parametrize("url", ["my-redis", "redis//cache:6379", "redis//cache?password=hunter2"])
def test_a_job_with_such_a_url_keeps_its_local_copies(new_cache, tmp_path, monkeypatch, said, url):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "$HOME?a=b #"))
    save(cache := new_cache(url, same_disk=True))
    assert load(cache) == FILES and os.listdir(tmp_path) == ["$HOME?a=b #"]
    (warning,) = said()
    assert "goes on without it" in warning and "hunter2" not in warning


def test_a_file_url_with_a_host_is_refused():
    with pytest.raises(SettingsError, match="absolute path"):
        parse_url("file://data/cache")


def fill(store, namespace, count, size=1000):
    keys = [f"cachekit:1:{namespace}:test:{number:040x}" for number in range(count)]
    for key in keys:
        store.put(key, bytes(size), None)
    return keys


def test_a_cap_holds_for_its_own_namespace_alone(tmp_path):
    theirs = fill(DirectoryStore(str(tmp_path), max_size=10**12), "production", 40)
    ours = fill(store := DirectoryStore(str(tmp_path), max_size=10_000), "product", 400)
    assert all(store.peek(theirs, 1))
    assert 0 < sum(map(bool, store.peek(ours, 1))) < 200


def test_a_job_that_names_no_cap_does_not_lower_one_that_was_set(tmp_path, monkeypatch):
    monkeypatch.setattr(Settings, "max_directory_size", 10_000)
    kept = fill(DirectoryStore(str(tmp_path), max_size=10**12), "default", 400)
    fill(
        store := DirectoryStore(str(tmp_path), max_size=Settings.max_directory_size), "default", 40
    )
    assert all(store.peek(kept, 1))
    fill(DirectoryStore(str(tmp_path), max_size=20_000), "default", 200)
    assert not all(store.peek(kept, 1))
