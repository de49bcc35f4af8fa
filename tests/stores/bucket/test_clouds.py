"""Each cloud's own library, against a server with the limits that the real services document."""

import logging
import os
import ssl
import sys
import time

import pytest

from cachekit.admin import listing, summary
from cachekit.admin.target import Target
from cachekit.testing import StoreContract
from cachekit_plugins.stores.bucket import bucket_store, throttling
from scripts import certificates
from scripts.redis_server import wait_until
from tests.engine.test_prefetch import run_program
from tests.helpers import FILES, counters, key_of, load, load_variant, save, save_variant

CLOUDS = pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
GRAPHS = ["first", "second", "third"]  # With their kernels, these are twelve entries.
LEASE = "cachekit:1:default:hint:lease:test:a"


@pytest.mark.usefixtures("patient_swaps")
class TestContract(StoreContract):
    @pytest.fixture(params=["gs", "az", "s3 lists_only_folders", "s3 unquoted_etags"])
    def store(self, request, start_bucket):
        scheme, *quirks = request.param.split()
        return Target.open(start_bucket(scheme, **dict.fromkeys(quirks, True)).url).store


@pytest.mark.parametrize("abruptly", [False, True])
@pytest.mark.parametrize(
    ("scheme", "quirk", "value"),
    [
        *((scheme, "one_write_a_second", True) for scheme in ("s3", "gs")),
        *((scheme, "throttled_share", 0.2) for scheme in ("s3", "gs", "az")),
        *(
            ("s3", quirk, True)
            for quirk in ("lists_only_folders", "no_conditions", "unquoted_etags", "needs_md5")
        ),
    ],
)
def test_every_entry_reaches_a_second_machine(
    start_bucket, new_cache, said, scheme, quirk, value, abruptly
):
    url = start_bucket(scheme, **{quirk: value}).url
    writer = new_cache(url, labels="env=ci", timeout=5)
    writer.session.tiers.synchronous = abruptly  # A worker finishes each upload at once.
    with writer.leases.scope():
        writer.leases.try_acquire(key_of(writer), stage=1)
        assert writer.leases.holds_any() and not any(run_program(writer, GRAPHS))
    writer.close()

    reader = new_cache(url, timeout=5)
    assert all(run_program(reader, GRAPHS)) and said() == []
    assert (counters(writer)["uploads"], counters(reader)["hits"]) == (12, 12)
    labelled = listing.Selection(labels=[("env", "ci")])
    assert len(list(listing.rows(Target.open(url), labelled))) == 12


@pytest.mark.parametrize("quirk", ["no_conditions", "unquoted_etags", "one_write_a_second"])
def test_a_lease_is_renewed_and_keeps_others_out(start_bucket, quirk):
    url = (server := start_bucket(**{quirk: True})).url
    first, second = (Target.open(url).store for _ in range(2))
    assert first.lease(LEASE, "first", 60) == second.lease(LEASE, "second", 60) == "first"
    (taken,) = server.bucket.objects.values()
    time.sleep(quirk == "one_write_a_second")
    assert first.lease(LEASE, "first", 60) == "first"
    assert list(server.bucket.objects.values()) != [taken]
    first.release(LEASE, "first")
    wait_until(lambda: not server.bucket.objects)


@CLOUDS
def test_a_release_spares_a_successors_lease(start_bucket, monkeypatch, scheme):
    url = start_bucket(scheme).url
    first, second = (Target.open(url).store for _ in range(2))
    first.lease(LEASE, "first", 60)
    read_lease = first._read_lease

    def overtaken(*arguments):
        found = read_lease(*arguments)
        second.delete([LEASE])
        second.lease(LEASE, "second", 60)
        return found

    monkeypatch.setattr(first, "_read_lease", overtaken)
    first.release(LEASE, "first")
    assert second.lease(LEASE, "third", 60) == "second"


def test_a_hint_that_was_turned_away_goes_with_the_next(start_bucket):
    store, name = Target.open(start_bucket(one_write_a_second=True).url).store, "cachekit:a"
    for member, pause in (("first", 0), ("second", 1), ("third", 0)):
        store.add_members({name: [member]}, 9, None)
        time.sleep(pause)
    assert set(store.members([name], 9)[0]) == {"first", "second", "third"}


def test_a_batch_keeps_what_it_has_fetched(start_bucket, new_cache, said, monkeypatch):
    monkeypatch.setattr(throttling, "RETRY_SECONDS", 0.3)
    server = start_bucket()
    run_program(writer := new_cache(server.url), GRAPHS)
    server.bucket.quirks.refused_part = key_of(writer, "third kernel 2").digest
    server.bucket.requests.clear()
    reader = new_cache(server.url, mode="read-only", timeout=30)

    assert run_program(reader, GRAPHS) == [True, True, False] and counters(reader)["hits"] == 11
    # Beside the entries, it reads the manifest and the marks of revocation.
    assert server.bucket.requests["GET"] - server.bucket.requests["refused"] == 13


@CLOUDS
def test_a_service_that_refuses_everything_is_an_outage(
    start_bucket, new_cache, said, monkeypatch, scheme
):
    monkeypatch.setattr(throttling, "RETRY_SECONDS", 0.1)
    cache = new_cache(start_bucket(scheme, throttled_share=1).url)
    assert load(cache) is None and cache.session.tiers.outage
    (warning,) = said()
    assert "503" in warning


@CLOUDS
def test_a_missing_bucket_is_named(start_bucket, new_cache, said, scheme):
    start_bucket(scheme)
    cache = new_cache(f"{scheme}://absent", timeout=30)
    assert load(cache) is None and not save(cache)
    (warning,) = said()
    assert "the bucket does not exist" in warning


@pytest.fixture
def slow_credentials(monkeypatch, tmp_path):
    def install(seconds):
        keys = '{"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b"}'
        (tmp_path / "issue.py").write_text(f"import time; time.sleep({seconds}); print({keys!r})")
        profile = f"[default]\ncredential_process = {sys.executable} {tmp_path / 'issue.py'}\n"
        (tmp_path / "config").write_text(profile)
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")

    return install


def test_credentials_may_take_longer_than_a_lookup(start_bucket, slow_credentials, new_cache, said):
    url = start_bucket().url
    slow_credentials(2.5)
    assert save(new_cache(url)) and load(new_cache(url)) == FILES and said() == []


def test_credentials_that_come_too_late_serve_from_then_on(
    start_bucket, slow_credentials, new_cache, said, monkeypatch
):
    url = start_bucket().url
    assert save(new_cache(url))
    slow_credentials(1)
    monkeypatch.setattr(bucket_store.BucketStore, "sign_in_seconds", 0.9)
    monkeypatch.setattr("cachekit.storage.breaker.FIRST_RETRY_SECONDS", 0.01)
    reader = new_cache(url)
    assert load(reader) is None and "its credentials did not come" in said()[0]
    wait_until(lambda: load(reader))


def test_the_variables_of_the_aws_command_line_count(start_bucket, new_cache, monkeypatch):
    server = start_bucket()
    monkeypatch.setenv("AWS_REGION", "us-gov-west-1")
    monkeypatch.setenv("AWS_SERVER_SIDE_ENCRYPTION", "aws:kms")
    monkeypatch.setenv("AWS_SSE_KMS_KEY_ID", "a key")
    assert save(new_cache(server.url))
    headers = server.latest["PUT"].headers
    assert "/us-gov-west-1/" in headers["authorization"]
    assert headers["x-amz-server-side-encryption"] == "aws:kms"
    assert headers["x-amz-server-side-encryption-aws-kms-key-id"] == "a key"


@CLOUDS
def test_connections_are_kept_and_certificates_parsed_once(
    start_bucket, monkeypatch, tmp_path, caplog, scheme
):
    certificate, key = certificates.for_loopback(tmp_path)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    server, loads = start_bucket(scheme, tls=context), []
    for name in ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE"):
        monkeypatch.setenv(name, str(certificate))
    load_certificates = ssl.SSLContext.load_verify_locations
    monkeypatch.setattr(
        ssl.SSLContext, "load_verify_locations", lambda *it: loads.append(load_certificates(*it))
    )
    caplog.set_level(logging.INFO)
    store, names = Target.open(server.url).store, [f"cachekit:{number}" for number in range(64)]
    for _ in range(3):
        assert store.get(names, 1, lambda: None) == [None] * 64

    assert len(loads) == 1 and server.bucket.requests["connections"] <= 32
    assert not server.bucket.requests["bucket metadata"] and len(caplog.records) <= 2


@CLOUDS
def test_a_download_reports_each_part_of_a_megabyte(start_bucket, scheme):
    store, calls = Target.open(start_bucket(scheme).url).store, []
    store.put("cachekit:a", os.urandom(3 << 20), None)
    store.get(["cachekit:a"], 10**8, lambda: calls.append(1))
    assert len(calls) >= 10


@CLOUDS
def test_a_command_reads_only_the_headers_that_it_shows(
    start_bucket, new_cache, monkeypatch, scheme
):
    monkeypatch.setattr("scripts.buckets.bucket_state.PAGE", 7)
    writer = new_cache((server := start_bucket(scheme)).url, labels="env=ci")
    assert all(save(writer, f"entry {number}") for number in range(30)) and save_variant(
        writer, "x"
    )
    assert load_variant(new_cache(server.url, mode="read-only"), "x")
    server.bucket.requests.clear()

    found = summary.summarise(target := Target.open(server.url))
    assert found["entries"] == found["labels"]["env=ci"]["entries"] == 31
    assert server.bucket.requests["GET"] == 17  # These are the counters and the one record of uses.
    assert found["size"] == sum(row.size for row in listing.rows(target, listing.Selection()))


def test_azures_identity_is_asked_once_and_before_the_first_lookup(
    start_bucket, monkeypatch, tmp_path, new_cache, said
):
    from azure.core.credentials import AccessToken

    from cachekit_plugins.stores.bucket import azure_client

    class SlowIdentity:
        def get_token(self, *scopes, **_):
            time.sleep(1)
            asked.append(scopes)
            return AccessToken("a token", int(time.time()) + 3600)

    certificate, key = certificates.for_loopback(tmp_path)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    server, asked, connect = start_bucket("az", tls=context), [], azure_client.ContainerClient
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "account")
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING")
    monkeypatch.setattr("azure.identity.DefaultAzureCredential", SlowIdentity)
    monkeypatch.setattr(
        azure_client,
        "ContainerClient",
        lambda _, *a, **k: connect(f"{server.endpoint}/account", *a, **k),
    )
    cache = new_cache(server.url, timeout=0.4)
    assert load(cache) is None and said() == [] and len(asked) == 1
    assert server.latest["GET"].headers["authorization"] == "Bearer a token"


def test_a_command_sees_the_labels_of_a_job_that_replaces_its_record(
    start_bucket, new_cache, monkeypatch
):
    server = start_bucket()
    job, get = new_cache(server.url, labels="release=2"), server.bucket.get
    assert save(job, "first")

    def overtaken(name):
        if ":hint:uses:" in name:
            monkeypatch.setattr(server.bucket, "get", get)
            save(job, "second")
        return get(name)

    monkeypatch.setattr(server.bucket, "get", overtaken)
    assert (
        "label:release:2"
        in Target.open(server.url).store.members([key_of(job, "first").hint("use")], 9)[0]
    )


def test_that_an_entry_never_expires_is_recorded_with_its_upload(start_bucket, new_cache):
    job = new_cache(url := start_bucket().url, ttl="never")
    job.save(key_of(job), lambda: FILES, 1.0)
    wait_until(lambda: counters(job)["uploads"])
    assert Target.open(url).store.lifetimes([str(key_of(job))]) == [float("inf")]
