"""Each way in which Redis is run, against real servers."""

import random
import ssl
import subprocess

import pytest

from cachekit.storage import breaker
from scripts import redis_server
from scripts.machines import PROJECT
from scripts.redis_server import RedisServer, free_port, wait_until
from tests.helpers import (
    FILES,
    counters,
    documented_user,
    key_of,
    load,
    load_variant,
    save,
    save_variant,
)

NAMES = [f"entry {number}" for number in range(30)]


def assert_shares(new_cache, url, said):
    writer = new_cache(url, labels="model=one")
    assert load(writer) is None
    with writer.leases.scope():
        writer.leases.wait_or_acquire(key_of(writer), lambda: None, stage=0, holders=1)
        assert save(writer) and save_variant(writer, "x > 1")
    reader = new_cache(url, ttl="30d")
    assert load(reader) == FILES and load_variant(reader, "x > 1") and reader.flush()
    assert counters(writer)["faults"] == counters(reader)["faults"] == 0
    assert said() == []


def test_a_cluster_is_found_from_any_node(cluster, new_cache, said):
    writer = new_cache(cluster[0].url)
    assert all(save(writer, name) for name in NAMES)
    assert all(node.client().dbsize() for node in cluster)
    for node in cluster:
        reader = new_cache(node.url)
        assert all(load(reader, name) for name in NAMES)
    assert_shares(new_cache, cluster[2].url, said)


def test_a_slot_that_is_moving_and_one_that_has_moved(cluster, new_cache, said):
    cache = new_cache(cluster[0].url)
    assert all(save(cache, name) for name in NAMES) and save(cache)
    key = str(key_of(cache))
    clients = [node.client() for node in cluster]
    ids = [client.execute_command("CLUSTER MYID") for client in clients]
    slot = clients[0].execute_command("CLUSTER KEYSLOT", key)
    old = next(n for n, client in enumerate(clients) if key.encode() in client.scan_iter())
    new = (old + 1) % 3

    clients[new].execute_command("CLUSTER SETSLOT", slot, "IMPORTING", ids[old])
    clients[old].execute_command("CLUSTER SETSLOT", slot, "MIGRATING", ids[new])
    for moved in clients[old].execute_command("CLUSTER GETKEYSINSLOT", slot, 10):
        clients[old].execute_command("MIGRATE", "127.0.0.1", cluster[new].port, moved, 0, 5000)
    assert cache.load(key_of(cache), dict, mutable=True) == FILES
    for client in (clients[new], *clients):
        client.execute_command("CLUSTER SETSLOT", slot, "NODE", ids[new])
    assert cache.load(key_of(cache), dict, mutable=True) == FILES
    assert save(cache, files={"new": b""}) and load(new_cache(cluster[0].url)) == {"new": b""}
    assert said() == []


def test_a_lost_node_costs_only_its_own_keys(cluster, new_cache, said):
    seed = cluster[0]
    cache = new_cache(seed.url, timeout=30)
    assert all(save(cache, name) for name in NAMES)
    on_seed = set(seed.client().scan_iter())
    seed.kill()
    for reader in (cache, new_cache(seed.url, timeout=30)):
        for name in NAMES:
            key = key_of(reader, name)
            found = reader.load(key, dict, mutable=True)
            assert found == (None if str(key).encode() in on_seed else FILES)
        reader.flush()
    (warning,) = said()
    assert "a node of the cluster cannot be reached" in warning


def test_a_single_server_that_replaces_a_cluster_is_used(cluster, new_cache, said, tmp_path):
    seed = cluster[0]
    cache = new_cache(seed.url)
    assert all(save(cache, name) for name in NAMES) and cache.flush()
    for node in cluster:
        node.kill()
    with RedisServer(tmp_path / "single", port=seed.port):
        assert_shares(new_cache, seed.url, said)


def test_a_stranger_at_a_lost_nodes_address_is_passed_over(cluster, new_cache, tmp_path):
    seed = cluster[0]
    cache = new_cache(seed.url)
    assert all(save(cache, name) for name in NAMES) and cache.flush()
    on_seed = set(seed.client().scan_iter())
    elsewhere = next(name for name in NAMES if str(key_of(cache, name)).encode() not in on_seed)
    seed.kill()
    with RedisServer(tmp_path / "stranger", "--requirepass", "other", port=seed.port):
        assert load(new_cache(seed.url), elsewhere) == FILES


def test_sentinel_carries_a_job_across_a_failover(start_redis, new_cache, said, monkeypatch):
    monkeypatch.setattr(breaker, "FIRST_RETRY_SECONDS", 0.02)
    secured = ("--requirepass", "pw", "--masterauth", "pw", "--repl-diskless-sync-delay", 0)
    primary = start_redis(*secured)
    replica = start_redis(*secured, "--replicaof", "127.0.0.1", primary.port)
    wait_until(lambda: replica.client(password="pw").info()["master_link_status"] == "up")
    sentinel = start_redis("--sentinel", "--requirepass", "other")
    control = sentinel.client(password="other")
    control.execute_command("SENTINEL", "MONITOR", "main", "127.0.0.1", primary.port, 1)
    control.execute_command("SENTINEL", "SET", "main", "auth-pass", "pw")
    control.execute_command("SENTINEL", "SET", "main", "down-after-milliseconds", 1500)
    wait_until(lambda: control.sentinel_slaves("main"))

    listed = f"127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}"  # The first one is down.
    url = f"redis+sentinel://:pw@{listed}/main?sentinel_password=other"
    assert_shares(new_cache, url, said)
    cache = new_cache(url)
    assert save(cache, "before")
    wait_until(lambda: replica.client(password="pw").exists(str(key_of(cache, "before"))))

    primary.kill()
    wait_until(lambda: save(cache, "after"))
    assert replica.client(password="pw").exists(str(key_of(cache, "after")))
    assert load(new_cache(url), "before") == FILES
    assert len(said()) <= 1


@pytest.fixture
def certificates(tmp_path):
    def make(name, *options):
        files = ("-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.crt")
        key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes")
        command = ["openssl", "req", "-x509", *key, *files, "-subj", f"/CN={name}", *options]
        subprocess.run(command, check=True, capture_output=True)

    for authority in ("ca", "other-ca"):
        make(authority, "-addext", "keyUsage=critical,keyCertSign")
    signed = ("-CA", tmp_path / "ca.crt", "-CAkey", tmp_path / "ca.key")
    # From 3.13 on, Python refuses a leaf that calls itself an authority, which is the default.
    signed += ("-addext", "basicConstraints=critical,CA:FALSE")
    make("named", *signed, "-addext", "subjectAltName=DNS:localhost")
    make("server", *signed, "-addext", "subjectAltName=IP:127.0.0.1")
    make("client", *signed)
    unnamed = ("-addext", "authorityKeyIdentifier=none", "-addext", "subjectKeyIdentifier=none")
    make("google", *signed, *unnamed, "-addext", "subjectAltName=IP:127.0.0.1")
    return tmp_path


def test_tls_with_a_private_ca_and_client_certificates(certificates, start_redis, new_cache, said):
    port, folder = free_port(), certificates
    start_redis(
        *("--tls-port", port, "--tls-ca-cert-file", folder / "ca.crt"),
        *("--tls-cert-file", folder / "server.crt", "--tls-key-file", folder / "server.key"),
    )
    client = f"ssl_certfile={folder}/client.crt&ssl_keyfile={folder}/client.key"
    assert_shares(
        new_cache, f"rediss://127.0.0.1:{port}?ssl_ca_certs={folder}/ca.crt&{client}", said
    )

    for refused in (
        f"127.0.0.1:{port}?ssl_ca_certs={folder}/other-ca.crt&{client}",
        f"localhost:{port}?ssl_ca_certs={folder}/ca.crt&{client}",
        f"127.0.0.1:{port}?ssl_ca_certs={folder}/ca.crt",
    ):
        assert load(new_cache(f"rediss://{refused}")) is None
    assert "TLS failed" in said()[0]


def test_a_private_ca_whose_certificates_have_no_key_identifier(
    certificates, start_redis, new_cache, said, monkeypatch
):
    def as_from_python_3_13(*arguments, make=ssl.create_default_context, **options):
        context = make(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", as_from_python_3_13)
    port, folder = free_port(), certificates
    start_redis(
        *("--tls-port", port, "--tls-auth-clients", "no"),
        *("--tls-cert-file", folder / "google.crt", "--tls-key-file", folder / "google.key"),
    )
    url = f"rediss://127.0.0.1:{port}?ssl_ca_certs={folder}/ca.crt"
    assert_shares(new_cache, url, said)
    assert load(new_cache(f"{url}&ssl_include_verify_flags=VERIFY_X509_STRICT")) is None
    assert "Authority Key Identifier" in said()[0]


def test_a_tls_cluster_that_announces_addresses(certificates, server, new_cache, said):
    ports, folder = [free_port() for _ in range(3)], certificates
    tls = (
        *(
            "--tls-ca-cert-file",
            f"{folder}/ca.crt",
            "--tls-auth-clients",
            "no",
            "--tls-cluster",
            "yes",
        ),
        *("--tls-cert-file", f"{folder}/named.crt", "--tls-key-file", f"{folder}/named.key"),
    )
    with redis_server.cluster(
        folder, *tls, each=[("--tls-port", str(port)) for port in ports]
    ) as nodes:
        url = f"rediss://localhost:{ports[0]}?ssl_ca_certs={folder}/ca.crt"
        writer = new_cache(url, timeout=30)
        assert all(save(writer, name) for name in NAMES) and said() == []
        assert all(node.client().dbsize() for node in nodes)
        reader = new_cache(url, timeout=30)
        assert all(load(reader, name) for name in NAMES) and reader.flush() and writer.flush()


def test_the_documented_rights_are_enough(server, new_cache, said):
    manual = (PROJECT / "docs" / "deployment.md").read_text()
    for name in ("writer", "reader"):
        server.client().execute_command(*documented_user(name, manual))
    assert_shares(new_cache, f"redis://writer:PASSWORD@127.0.0.1:{server.port}", said)
    url = f"redis://reader:PASSWORD@127.0.0.1:{server.port}"
    reader = new_cache(url, mode="read-only")
    assert load(reader) and load_variant(reader, "x > 1") and reader.flush()
    assert server.client().acl_log() == []


def test_a_unix_socket(start_redis, new_cache, said, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "r.sock"  # Such a path has to be short.
    start_redis("--unixsocket", path)
    wait_until(path.exists)
    assert_shares(new_cache, f"unix://{path}?db=2", said)


def test_valkey(start_redis, new_cache, said):
    assert_shares(new_cache, start_redis(program="valkey-server").url, said)


def test_under_maxmemory_any_key_may_vanish_and_cause_only_a_miss(start_redis, new_cache, said):
    server = start_redis("--maxmemory", "3mb", "--maxmemory-policy", "allkeys-random")
    values = {name: {"noise": random.Random(name).randbytes(200_000)} for name in NAMES}
    writer = new_cache(server.url)
    assert all(save(writer, name, files) for name, files in values.items())
    reader = new_cache(server.url)
    assert all(load(reader, name) in (None, files) for name, files in values.items())
    assert counters(reader)["hits"] and list(counters(reader)["miss_reasons"]) == ["absent"]
    assert said() == []
