"""What a released version stored must open in every later one. Never make these samples again."""

import dataclasses
import json
import shutil
import threading
from pathlib import Path

import cachekit
from cachekit.admin import listing, summary
from cachekit.admin.target import Target
from tests.helpers import FILES, load, load_variant

SAMPLES = Path(__file__).parent / "samples" / "format-1"
SECRET = "the secret of the samples"


def assert_holds_the_sample(url, new_cache):
    assert load(new_cache(url, mode="read-only")) == FILES
    assert load_variant(new_cache(url, mode="read-only", secret=SECRET), "x > 1") == "x > 1"
    target = Target.open(str(url))
    rows = list(listing.rows(target, listing.Selection(labels=[("model", "a sample")])))
    assert [row.name for row in rows] == ["example", "example"]
    assert summary.summarise(target)["miss_reasons"] == {"absent": 1}


def test_a_directory(new_cache, tmp_path):
    assert_holds_the_sample(shutil.copytree(SAMPLES / "directory", tmp_path / "copy"), new_cache)


def test_redis(new_cache, server):
    redis = server.client()
    for key, (kind, value) in json.loads((SAMPLES / "redis.json").read_text()).items():
        if kind == "string":
            redis.set(key, bytes.fromhex(value))
        else:
            redis.zadd(key, value) if kind == "zset" else redis.hset(key, mapping=value)
    assert_holds_the_sample(server.url, new_cache)


def test_a_trace():
    """Its guards and bytecode are for the torch and the Python that its key names."""
    import torch._dynamo  # noqa: F401 - the layer is loaded only after it

    from cachekit_plugins.traces.trace import Trace

    trace = Trace.from_files({"trace.pickle": (SAMPLES / "trace.pickle").read_bytes()})
    for part in (trace, trace.dependencies, trace.code, trace.dependencies.outline):
        # A field that is newer than the sample must have a default on its class.
        names = {field.name for field in dataclasses.fields(part)}
        assert vars(part).keys() <= names and all(hasattr(part, name) for name in names)
    assert trace.dependencies.variables == ["SCALE"] and "graph" in trace.dependencies.made_kinds


def test_a_blob_from_dumps():
    found = cachekit.loads((SAMPLES / "dumps.bin").read_bytes())
    assert found["lock"] is found["same lock"] and found["lock"].acquire(blocking=False)
    assert isinstance(found["rlock"], type(threading.RLock()))
    assert found["record"].size == 3
    assert found["tensor"].tolist() == [1, 3] and found["tensor"].stride() == (2,)
