import os
import pickle
import pty
import py_compile
import random
import subprocess
import sys
import time

import msgpack
import pytest
from prometheus_client.parser import text_string_to_metric_families

from cachekit import __version__
from cachekit.admin.target import Target
from cachekit.format import entry
from cachekit.format.header import make_header
from scripts.machines import PROJECT
from scripts.redis_server import free_port
from tests.helpers import FILES, key_of, load, load_variant, save, save_variant

SECRET = "the fleet's own secret"
KINDS = ["directory", "redis-server", "s3", "gcs", "azure"]
every_store = pytest.mark.parametrize("url", [*KINDS, "cluster"], indirect=True)
# A cluster takes seconds to form.
most_stores = pytest.mark.parametrize("url", KINDS, indirect=True)


@pytest.fixture
def two_models(url, new_cache):
    one = new_cache(url, labels="model=one,env=prod")
    save(one, "only one"), save(one, "shared"), save_variant(one, "x > 1")
    two = new_cache(url, labels="model=two,env=prod")
    assert load(two, "shared") and load(two, "only two") is None and save(two, "only two")
    return one


@every_store
def test_an_operators_day(url, two_models, new_cache, cli, tmp_path):
    assert cli("ls", "--json").names == ["example", "only one", "only two", "shared"]
    assert cli("ls", "--json", "--label", "model=two").names == ["only two", "shared"]

    stats = cli("stats", "--json").json
    assert (stats["entries"], stats["hits"], stats["miss_reasons"]) == (4, 1, {"absent": 1})
    assert stats["size"] == sum(row["size"] for row in cli("ls", "--json").json)
    assert {label: n["entries"] for label, n in stats["labels"].items()} == {
        "env=prod": 4,
        "model=one": 3,
        "model=two": 2,
    }
    assert cli("verify", "--json").json["states"] == {"unsigned": 4}
    assert (
        cli("copy", url, tmp_path / "image", "--label", "model=one", "--json").json["entries"] == 3
    )

    evicted = cli("evict", "--label", "model=one", "--yes", "--json").json
    assert (len(evicted["evicted"]), len(evicted["unlabelled"])) == (2, 1)
    assert cli("ls", "--json", "--label", "model=one").json == []
    reader = new_cache(url)
    assert load(reader, "shared") and load(reader, "only two") and not load(reader, "only one")
    assert cli("verify", "--json").json["orphaned_hints"] == 0

    from_image = new_cache(tmp_path / "image")
    assert load(from_image, "only one") == FILES and load_variant(from_image, "x > 1")
    assert len(cli("ls", "--json", "--label", "model=one", "--url", tmp_path / "image").json) == 3


@pytest.mark.parametrize("url", ["directory", "redis-server", "s3"], indirect=True)
@pytest.mark.parametrize("command", ["ls", "stats", "explain", "verify", "evict --all"])
def test_an_empty_store(url, cli, command):
    result = cli(*command.split())
    assert result.code == 0 and result.out and result.err == ""
    found = cli(*command.split(), "--json").json
    assert found == [] or not (found.get("entries") or found.get("checked") or found.get("evicted"))


def test_filters_sorting_and_a_limit(url, new_cache, cli, server):
    def store(name, kind, days_old, size, torch, facts):
        cache = new_cache(url)
        key = cache.make_key(kind, name, [name], facts)
        header = make_header(str(key), kind, name, facts=facts, compile_seconds=days_old)
        header.update(created=time.time() - days_old * 86400, versions={"torch": torch})
        files = {"file": random.Random(0).randbytes(size)}
        server.client().set(str(key), entry.encode(header, files, None, 10**6))

    store("old", "fx", 30, 1000, "2.1.2+cu121", {"gpu": "NVIDIA H100 9 0"})
    store("new", "cpp", 1, 3000, "2.14.1", {"cpu_flags": "avx2 " * 2000})
    store("reused", "cpp", 20, 2000, "2.14.1", {"cpu_flags": "avx2"})
    cache = new_cache(url)
    assert cache.load(cache.make_key("cpp", "", ["reused"], {}), dict) and cache.flush()

    def listed(*arguments):
        return [row["name"] for row in cli("ls", "--json", *arguments).json]

    assert listed() == ["reused", "new", "old"]
    assert (
        listed("--kind", "fx") == listed("--torch", "2.1") == listed("--device", "h100") == ["old"]
    )
    assert listed("--device", "cuda") == listed("--unused-for", "7d") == ["old"]
    assert listed("--older-than", "7d") == ["reused", "old"]
    assert listed("--device", "cpu", "--sort", "age") == ["new", "reused"]
    assert listed("--sort", "size", "--limit", 2) == ["new", "reused"]
    assert listed("--sort", "name", "--reverse", "--limit", 1) == ["reused"]
    assert listed("--namespace", "other") == [] and listed("--namespace", "x", "--all-namespaces")


class Explosive:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@every_store
def test_show_takes_a_prefix_and_extracts_without_unpickling(url, new_cache, cli, tmp_path):
    source, binary = "import triton\n@triton.jit\ndef f(): ...", b"\x7fELF and so on"
    cache = new_cache(url, secret=SECRET)
    save(cache, files={"state.pickle": pickle.dumps([Explosive(), source, binary])})
    prefix = key_of(cache).digest[:5]

    shown = cli("show", prefix, "--json", "--extract", tmp_path / "out").json
    assert (shown["key"], shown["seal"]) == (str(key_of(cache)), "other signer")
    assert (tmp_path / "out" / "state-1.py").read_text() == source
    assert (tmp_path / "out" / "state-2.elf").read_bytes() == binary
    assert "exists" in cli("show", prefix, "--extract", tmp_path / "out").err

    save(cache, "another")
    assert "fits more than one" in cli("show", "cachekit:1:").err
    assert cli("show", "nothing") == (
        1,
        "",
        f"cachekit: no entry in {url} has a key like 'nothing'\n",
    )


def test_evict_asks_first_and_needs_a_selection(two_models, cli, monkeypatch):
    assert cli("evict", "--yes").code == cli("evict", "--label", "", "--yes").code == 2
    assert "Would evict 4 entries" in cli("evict", "--all", "--dry-run").out
    assert cli("evict", "--all").code == cli("evict", "--all", typed="n\n").code == 1
    with monkeypatch.context() as patch:
        patch.setenv("CACHEKIT_MODE", "read-only")
        assert "read-only" in cli("evict", "--all", "--yes").err
    assert len(cli("ls", "--json").json) == 4

    assert cli("evict", key_of(two_models, "shared").digest[:8], typed="y\n").code == 0
    assert cli("ls", "--json").names == ["example", "only one", "only two"]


@every_store
def test_evicting_to_a_size_keeps_what_saves_most(url, new_cache, cli):
    cache = new_cache(url)
    for name, size, seconds in (("dear", 10_000, 90), ("cheap", 10_000, 5), ("bulky", 900_000, 90)):
        save(cache, name, {"file": random.Random(0).randbytes(size)}, seconds)
    cli("evict", "--to-size", "30kB", "--yes")
    assert cli("ls", "--json").names == ["cheap", "dear"]
    cli("evict", "--to-size", "15kB", "--yes")
    assert cli("ls", "--json").names == ["dear"]


def test_no_command_touches_other_keys_or_lists_them_all_at_once(
    two_models, server, new_cache, cli
):
    redis = server.client()
    others = {b"cart:1", b"cachekit", b"cachekit:other:app", b"pt2:notes", b"\xff"}
    redis.mset(dict.fromkeys([*others, "pt2:fx-graph-v1::fabc:c1"], "theirs"))
    save(new_cache(server.url, namespace="default*"))
    redis.config_resetstat()

    cli("evict", "--all", "--yes"), cli("verify", "--repair"), cli("stats")
    assert cli("ls", "--json").json == []
    assert cli("ls", "--json", "--namespace", "default*").names == ["example"]
    (row,) = cli("ls", "--json", "--pytorch").json
    assert (row["kind"], row["name"], row["size"]) == ("pt2:fx-graph-v1", "fabc", 6)
    cli("evict", "--pytorch", "--all", "--yes")
    assert {key for key in redis.scan_iter() if not key.startswith(b"cachekit:1:")} == others
    assert not [name for name in redis.info("commandstats") if "keys" in name or "flush" in name]


def test_verify_repairs_damage_and_leaves_what_others_signed(
    server, url, new_cache, cli, monkeypatch
):
    redis, ours = server.client(), new_cache(url, secret=SECRET)
    for name in ("whole", "cut", "forged", "newer", "evicted"):
        save(ours, name)
    save(new_cache(url, secret=SECRET[::-1]), "theirs"), save(new_cache(url), "plain")
    save_variant(ours, "x > 1")
    cut, forged, newer, evicted = (
        str(key_of(ours, n)) for n in ("cut", "forged", "newer", "evicted")
    )
    redis.set(cut, redis.get(cut)[:-1])
    document = msgpack.unpackb(redis.get(forged))
    redis.set(forged, entry.frame(msgpack.packb(document["header"]), [document["payload"]], None))
    redis.set(newer, msgpack.packb({"format": 2}))
    redis.delete(evicted, str(key_of(ours).for_guards("x > 1")))
    monkeypatch.setenv("CACHEKIT_SECRET", SECRET)

    result = cli("verify", "--json")
    assert result.code == 1 and set(result.json["damaged"]) == {cut, forged}
    assert result.json["orphaned_hints"] == 3
    assert cli("verify", "--repair").code == 0
    after = cli("verify", "--json").json
    assert after["states"] == {"signed": 1, "other signer": 1, "unsigned": 1, "newer format": 1}
    assert after["orphaned_hints"] == 0


def test_copy_keeps_signatures_and_leaves_damage_behind(server, url, new_cache, cli, tmp_path):
    cache = new_cache(url, secret=SECRET)
    save(cache), save(cache, "cut")
    server.client().setrange(str(key_of(cache, "cut")), 500, "?" * 16)
    result = cli("copy", url, tmp_path / "copy")
    assert result.code == 1 and "Copied 1 entry" in result.out and "left out" in result.err
    assert load(new_cache(tmp_path / "copy", secret=SECRET)) == FILES


def test_copy_counts_only_what_the_destinations_cap_has_left(
    url, new_cache, cli, monkeypatch, tmp_path
):
    cache = new_cache(url)
    for number in range(12):
        save(cache, str(number), {"file": os.urandom(50_000)})
    monkeypatch.setenv("CACHEKIT_MAX_DIRECTORY_SIZE", "300kB")
    copied = cli("copy", url, tmp_path / "small", "--json")
    left = len(cli("ls", "--json", "--url", tmp_path / "small").json)
    assert (copied.code, copied.json["entries"]) == (1, left) and left < 12
    assert len(copied.json["left_out"]) == 12 - left


HOSTILE = '[red]x\x1b[2J\n"*\\{é'


@every_store
def test_labels_and_names_stay_text(url, new_cache, cli):
    save(new_cache(url, labels={"model": HOSTILE}), HOSTILE)
    save(new_cache(url, labels="model=plain"), "plain")
    assert cli("ls", "--json", "--label", "model=*").json == []
    assert cli("ls", "--json", "--label", f"model={HOSTILE}").names == [HOSTILE]
    assert len(cli("ls").out.splitlines()) == 3 and "\x1b" not in cli("ls").out + cli("stats").out

    families = {f.name: f for f in text_string_to_metric_families(cli("stats", "--prometheus").out)}
    labels = {sample.labels["label"] for sample in families["cachekit_label_entries"].samples}
    assert labels == {"model=plain", 'model=[red]x\\x1b[2J\\n"*\\{é'}
    assert families["cachekit_entries"].samples[0].value == 2

    screen, terminal = pty.openpty()
    environment = {**os.environ, "COLUMNS": "80", "TERM": "xterm"}
    subprocess.run(
        [sys.executable, "-m", "cachekit", "ls"], stdout=terminal, env=environment, check=True
    )
    shown = os.read(screen, 65536).decode()
    assert r"[red]x\x1b" in shown and "\x1b[2J" not in shown


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["ls", "--url", f"redis://:hunter2@127.0.0.1:{free_port()}"], 3, "Connection refused"),
        (["--url", "redis://:hunter2@a:b", "ls"], 2, "port must be a number"),
        (["ls", "redis://:hunter2@a"], 2, "unexpected extra argument"),
        (["evict", "--older-than", "7", "--yes"], 2, "--older-than: '7' has no unit; write 7d"),
        (["evict", "--unused-for", "0.5", "--yes"], 2, "--unused-for: '0.5' has no unit"),
        (["copy", "./not there", "./elsewhere"], 1, "./not there does not exist"),
        (["ls", "--older-than", "soon"], 2, "--older-than: 'soon' is not a duration"),
        (["ls", "--lable", "a=b"], 2, "--lable"),
        (["list"], 2, "No such command"),
    ],
    ids=[
        "down",
        "bad url",
        "url out of place",
        "no unit",
        "no unit, unused",
        "no source",
        "bad value",
        "bad option",
        "bad command",
    ],
)
def test_an_error_is_one_line_with_no_secret(cli, arguments, code, cause):
    result = cli(*arguments)
    assert (result.code, result.out) == (code, "")
    assert cause in result.err and result.err.count("\n") == 1 and "hunter2" not in result.err


def test_the_fronts_work_and_import_no_torch(two_models):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        assert " torch\n" not in done.stderr
        return done.stdout

    assert run("-m", "cachekit", "--version") == f"cachekit {__version__}\n"
    assert "only one" in run(PROJECT / "scripts" / "inspect_cache.py", "--label", "model=one")
    assert "Evicted 4" in run(PROJECT / "scripts" / "evict_cache.py", "--all", "--yes")


@every_store
def test_damage_and_orphans_are_explained_and_repaired(url, new_cache, cli):
    cache, store = new_cache(url), Target.open(url).store
    save(cache), save(cache, "cut"), save(cache, "lost")
    store.put(cut := str(key_of(cache, "cut")), b"what is left", None)
    store.delete([str(key_of(cache, "lost"))])
    assert load(reader := new_cache(url), "cut") is None and reader.flush()

    assert [miss["reason"] for miss in cli("explain", "--json").json] == ["damaged"]
    found = cli("verify", "--json").json
    assert (list(found["damaged"]), found["orphaned_hints"]) == ([cut], 1)
    assert cli("verify", "--repair").code == 0 and cli("ls", "--json").names == ["example"]
    assert cli("verify", "--json").json["orphaned_hints"] == 0


@every_store
def test_doctor_tries_each_write_and_leaves_nothing(url, cli):
    pytest.importorskip("torch")
    result = cli("doctor", "--json")
    findings = [check["finding"] for check in result.json["checks"]]
    assert result.code == 0 and "can read and write" in findings
    assert any(finding.startswith("speedups: ") for finding in findings)
    assert list(Target.open(url).store.scan("cachekit:")) == []


def test_doctor_says_when_torch_has_no_bytecode(cli, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(sys, "pycache_prefix", str(tmp_path / "bytecode"))

    def check():
        checks = cli("doctor", "--json", "--url", str(tmp_path)).json["checks"]
        return next(check for check in checks if check["name"] == "bytecode")

    assert (missing := check())["status"] == "warning" and "compileall" in missing["fix"]
    py_compile.compile(f"{torch.__path__[0]}/_dynamo/test_minifier_common.py")
    assert check()["status"] == "ok"


def test_doctor(server, cli, monkeypatch):
    pytest.importorskip("torch")

    def checks(result):
        return {check["name"]: check for check in result.json["checks"]}

    server.client().execute_command(
        "ACL", "SETUSER", "job", "on", ">hunter2", "~*", "+@read", "+info"
    )
    monkeypatch.setenv("CACHEKIT_URL", f"redis://job:hunter2@127.0.0.1:{server.port}")
    monkeypatch.setenv("CACHEKIT_TTL", "7d")
    monkeypatch.setenv("CACHEKIT_AUDIT", "5%")
    result = cli("doctor", "--json")
    assert result.code == 1 and "hunter2" not in result.out
    assert result.json["settings"]["audit"]["value"] == "0.05"
    assert result.json["settings"]["ttl"] == {"value": "7d", "source": "CACHEKIT_TTL"}
    assert "CACHEKIT_MODE=read-only" in checks(result)["rights"]["fix"]
    assert "maxmemory" in checks(result)["eviction"]["fix"]

    healthy = cli("doctor", "--json", "--url", server.url)
    assert healthy.code == 0 and server.client().dbsize() == 0
    assert any("graphs" in check["finding"] for check in healthy.json["checks"])

    monkeypatch.setenv("CACHEKIT_SECRET", "hunter2")
    assert "at least 16 bytes" in checks(cli("doctor", "--json"))["settings"]["finding"]
