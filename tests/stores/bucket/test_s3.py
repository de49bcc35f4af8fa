"""A bucket in a real S3 server."""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cachekit
from cachekit.admin import listing
from cachekit.admin.target import Target
from cachekit.storage import writer as writer_module
from cachekit_plugins.stores.bucket import bucket_url
from scripts import s3_server
from scripts.delayed_link import DelayedLink
from scripts.faulty_link import FaultyLink
from scripts.redis_server import wait_until
from tests.engine.test_prefetch import run_program
from tests.helpers import (
    FILES,
    assert_warm,
    counters,
    load,
    load_variant,
    save,
    save_variant,
)


@pytest.fixture
def reach_by(bucket, monkeypatch):
    return lambda port: monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")


@pytest.fixture
def link(minio, reach_by):
    with DelayedLink(minio.port, 0) as counting:
        reach_by(counting.port)
        yield counting


@pytest.fixture
def allow_only(minio, monkeypatch):
    def assume(*actions):
        rule = {"Effect": "Allow", "Action": actions, "Resource": ["arn:aws:s3:::*"]}
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        role = {"RoleArn": "arn:minio:iam:::role/tests", "RoleSessionName": "tests"}
        found = minio.client("sts").assume_role(Policy=policy, **role)["Credentials"]
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", found["AccessKeyId"])
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", found["SecretAccessKey"])
        monkeypatch.setenv("AWS_SESSION_TOKEN", found["SessionToken"])

    return assume


def test_three_machines_compile_once_and_a_forked_worker_starts_warm(machine, bucket):
    fleet = [machine(CACHEKIT_URL=bucket, CACHEKIT_TIMEOUT=60) for _ in range(3)]
    started = [member.start(["pointwise.py"]) for member in fleet]
    runs = [member.finish(process) for member, process in zip(fleet, started, strict=True)]
    assert sorted(bool(run.compiler_runs) for run in runs) == [False, False, True]
    assert sum(run.report["torch"].get("fxgraph_cache_miss", 0) for run in runs) == 1

    run = machine(CACHEKIT_URL=bucket, CACHEKIT_TIMEOUT=60).play("forked_worker")
    assert_warm(run)
    assert run.report["parent had used the store"]


def test_a_start_that_only_hits_reads_each_entry_once_and_writes_two_objects(
    bucket, link, new_cache
):
    graphs = [f"graph {number}" for number in range(10)]
    assert not any(run_program(new_cache(bucket, labels="env=ci"), graphs))
    link.requests.clear()
    assert all(run_program(new_cache(bucket, labels="env=prod"), graphs))

    # Beside the 40 entries, it reads its manifest, the marks of revocation and the counters.
    assert link.requests == {"GET": 43, "PUT": 2}
    rows = listing.rows(Target.open(bucket), listing.Selection())
    assert [row.labels for row in rows] == [(("env", "ci"), ("env", "prod"))] * 40


def test_further_starts_add_no_objects_but_for_the_counters(bucket, new_cache, minio):
    def objects():
        prefix = bucket_url.parse(bucket).prefix
        found = minio.client().list_objects_v2(Bucket=s3_server.BUCKET, Prefix=prefix)["Contents"]
        return {item["Key"] for item in found if ":counters" not in item["Key"]}

    run_program(new_cache(bucket), ["graph"])
    before = objects()
    assert run_program(new_cache(bucket), ["graph"]) == [True] and objects() == before


def test_a_server_that_never_exits_records_its_uses(bucket, new_cache, monkeypatch):
    monkeypatch.setattr(writer_module, "_LONGEST_DEFERRAL_SECONDS", 0.05)
    save(new_cache(bucket))
    assert load(new_cache(bucket, labels="env=prod"))
    chosen = listing.Selection(labels=[("env", "prod")])
    wait_until(lambda: list(listing.rows(Target.open(bucket), chosen)))


def test_variants_that_are_stored_at_once_all_survive(bucket, new_cache):
    guards = [f"size == {number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(save_variant, [new_cache(bucket, timeout=60) for _ in guards], guards))
    reader = new_cache(bucket)
    assert [load_variant(reader, text) for text in guards] == guards


def test_a_signed_reader_needs_two_rights_and_sends_no_write(
    bucket, link, allow_only, new_cache, said
):
    secret = "the fleet's own secret"
    save(writer := new_cache(bucket, secret=secret)), save_variant(writer, "x > 1")
    allow_only("s3:GetObject", "s3:ListBucket")
    link.requests.clear()
    reader = new_cache(bucket, mode="read-only", secret=secret)
    assert load(reader) and load_variant(reader, "x > 1") and save(reader, "new")
    assert load(new_cache(bucket, mode="read-only")) is None
    assert set(link.requests) == {"GET", "LIST"} and said() == []


def test_without_the_right_to_write_it_is_still_read(bucket, allow_only, new_cache, said):
    save(new_cache(bucket))
    allow_only("s3:GetObject", "s3:ListBucket")
    cache = new_cache(bucket)
    assert not save(cache, "new") and load(cache) == FILES
    (warning,) = said()
    assert "s3:PutObject" in warning and "It is still read" in warning


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("down", "the connection failed"),
        ("silent", "did not answer within"),
        ("drip", "did not answer within"),
        ("cut", "the connection failed"),
        ("no bucket", "the bucket does not exist"),
        ("no right", "s3:GetObject and s3:ListBucket"),
        ("wrong key", "the credentials were refused"),
        ("no key", "no AWS credentials were found"),
        ("no extra", r"the extra \[s3\] is not installed"),
    ],
)
def test_an_unusable_bucket_is_a_miss_with_one_warning(
    bucket, minio, reach_by, allow_only, new_cache, said, monkeypatch, fault, cause
):
    save(new_cache(bucket))
    with FaultyLink(minio.port, fault if fault in ("silent", "drip", "cut") else "healthy") as link:
        reach_by(1 if fault == "down" else link.port)
        if fault == "no right":
            allow_only("s3:GetBucketLocation")
        elif fault == "wrong key":
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
        elif fault == "no key":  # The test's environment leaves botocore no other place to look.
            monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        elif fault == "no extra":
            monkeypatch.delitem(sys.modules, "cachekit_plugins.stores.bucket.s3_client")
            monkeypatch.setitem(sys.modules, "botocore.session", None)
            assert cachekit.enable(bucket)
        url = "s3://absent" if fault == "no bucket" else bucket
        cache = new_cache(url, timeout=0.2 if fault in ("silent", "drip") else 30)
        for number in range(5):
            assert load(cache) is None and not save(cache, f"new {number}")
    assert counters(cache)["miss_reasons"] == {"store_unavailable": 5}
    (warning,) = said()
    assert re.search(cause, warning) and "hunter2" not in warning


def test_the_usual_latency_of_a_bucket_does_not_count_as_slowness(
    bucket, minio, reach_by, new_cache, said
):
    with DelayedLink(minio.port, 0.1) as link:
        reach_by(link.port)
        cache = new_cache(bucket, timeout=1, mode="read-only")
        assert [load(cache, str(number)) for number in range(25)] == [None] * 25
    assert counters(cache)["miss_reasons"] == {"absent": 25} and said() == []


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("s3://b", ("s3", "b", "")),
        ("S3://b.c//x y/z/", ("s3", "b.c", "x y/z/")),
        ("gs://b/x", ("gs", "b", "x/")),
    ],
)
def test_urls_as_typed(url, address):
    assert bucket_url.parse(url) == address


@pytest.mark.parametrize(
    "url", ["s3://", "s3:///x", "s3://k:hunter2@b", "az://c/x?sig=hunter2", "gs://b/../x"]
)
def test_a_malformed_url_is_refused_without_its_secret(url):
    with pytest.raises(cachekit.SettingsError) as caught:
        cachekit.enable(url)
    assert "hunter2" not in str(caught.value)
