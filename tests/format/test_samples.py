"""What a released version stored must open in every later one. Never make these samples again."""

import dataclasses
import functools
import json
import math
import shutil
import threading
from pathlib import Path

import pytest

import cachekit
from cachekit.admin import listing, run_listing, summary, verification
from cachekit.admin.target import Target
from cachekit.format import entry
from cachekit.reporting import run_record
from tests.helpers import FILES, TORCH, declaring, load, load_variant, save_variant

SAMPLES = Path(__file__).parents[1] / "samples" / "format-1"
LATER_SAMPLES = SAMPLES.with_name("5f9db99")  # It added sidecars, buckets and records of runs.
SECRET = "the secret of the samples"


def require_the_torch_of_the_samples():
    """Kernels and guards pickle torch's own classes, and their keys name its version."""
    if TORCH != (2, 14):
        pytest.skip("the sample was written by torch 2.14")


RELEASES = pytest.mark.parametrize("samples", [SAMPLES, LATER_SAMPLES], ids=["5658386", "5f9db99"])


@pytest.fixture
def new_cache(new_cache):
    """The samples' kind depends on nothing, so that their keys are the same on every host."""
    return functools.partial(new_cache, extra_plugins=[declaring(cachekit.Kind("test", ()))])


def assert_holds_the_sample(url, new_cache):
    assert load(new_cache(url, mode="read-only")) == FILES
    assert load_variant(new_cache(url, mode="read-only", secret=SECRET), "x > 1") == "x > 1"
    target = Target.open(str(url))
    rows = list(listing.rows(target, listing.Selection(labels=[("model", "a sample")])))
    assert [row.name for row in rows] == ["example", "example"]
    assert summary.summarise(target)["miss_reasons"] == {"absent": 1}
    assert not verification.verify(target, repair=False).damaged


@RELEASES
def test_a_directory(new_cache, tmp_path, samples):
    assert_holds_the_sample(shutil.copytree(samples / "directory", tmp_path / "copy"), new_cache)


@RELEASES
def test_a_directory_keeps_its_variants_and_labels_when_it_is_written_to(
    new_cache, tmp_path, samples
):
    folder = shutil.copytree(samples / "directory", tmp_path / "copy")
    cache = new_cache(folder, secret=SECRET, labels="env=new")
    assert load_variant(cache, "x > 1") and cache.flush() and save_variant(cache, "x > 2")

    reader = new_cache(folder, secret=SECRET, mode="read-only")
    assert load_variant(reader, "x > 1") and load_variant(reader, "x > 2")
    both = listing.Selection(labels=[("model", "a sample"), ("env", "new")])
    assert len(list(listing.rows(Target.open(str(folder)), both))) == 1


@RELEASES
def test_redis(new_cache, server, samples):
    redis = server.client()
    for key, (kind, value) in json.loads((samples / "redis.json").read_text()).items():
        if kind == "string":
            redis.set(key, bytes.fromhex(value))
        else:
            redis.zadd(key, value) if kind == "zset" else redis.hset(key, mapping=value)
    assert_holds_the_sample(server.url, new_cache)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_bucket(new_cache, start_bucket, monkeypatch, scheme):
    server = start_bucket(scheme)
    for name, value in json.loads((LATER_SAMPLES / "bucket.json").read_text()).items():
        server.bucket.put(name, bytes.fromhex(value), None)
    assert_holds_the_sample(server.url, new_cache)

    monkeypatch.setattr(run_record, "LIFETIME_SECONDS", math.inf)
    runs = run_listing.History(Target.open(server.url)).matching(listing.Selection())
    assert [(run["misses"], run["findings"]) for run in runs] == [(1, [])]


def test_a_trace_of_revision_2_with_its_guards_and_bytecode():
    require_the_torch_of_the_samples()
    import torch._dynamo  # noqa: F401 - the layer is loaded only after it

    from cachekit_plugins.traces import pickling
    from cachekit_plugins.traces.trace import Trace

    blob = (LATER_SAMPLES / "trace.bin").read_bytes()
    files = entry.decode(blob, entry.read_header(blob)["key"], None, 10**6).files
    trace = Trace.from_files(files)

    dependencies = trace.dependencies
    for part in (trace, dependencies, trace.code, dependencies.outline):
        # A field that is newer than the sample must have a default on its class.
        assert all(hasattr(part, field.name) for field in dataclasses.fields(part))
    assert dependencies.variables == ["SCALE"] and "graph" in dependencies.made_kinds
    assert "get_default_dtype" in [question.name for question in dependencies.questions]
    assert dependencies.outline.devices == ["cpu"]
    recipe = pickling.loads(dependencies.recipe, lambda *reference: str(reference))
    assert "TENSOR_MATCH" in [check.method for check in recipe.checks]
    _, names, _ = pickling.loads(trace.code.parts, lambda kind, _: kind)
    assert "name" in names and len(pickling.loads(trace.code.resumes, lambda *_: None)) == 1


def test_kernels(null_machine):
    require_the_torch_of_the_samples()
    reader = null_machine(CACHEKIT_URL="")
    run = reader.play("sample_kernels", SAMPLES / "kernels.bin")

    assert not any(command.startswith("ptxas") for command in run.compiler_runs)
    assert list(run.report["kernels"]) == ["static", "not static"]
    for name, kernel in run.report["kernels"].items():
        assert kernel["cubins"] == run.report["written"][name] and kernel["locks_work"]
        assert kernel["static"] is (name == "static") and kernel["launchers"] == 2
        assert all(Path(path).is_relative_to(reader.root) for path in kernel["paths"])


def test_a_blob_with_cycles():
    found = cachekit.loads((SAMPLES / "cycle.bin").read_bytes())
    owner, ring = found["owner"], found["ring"]
    first, second = owner.children
    assert first is second and first.owner is owner and first.lock is owner.lock
    assert ring.name == "a ring" and ring.next[0] is ring  # This cycle leads through a token.


def test_a_blob_from_dumps():
    found = cachekit.loads((SAMPLES / "dumps.bin").read_bytes())
    assert found["lock"] is found["same lock"] and found["lock"].acquire(blocking=False)
    assert isinstance(found["rlock"], type(threading.RLock()))
    assert found["record"].size == 3
    assert found["tensor"].tolist() == [1, 3] and found["tensor"].stride() == (2,)
