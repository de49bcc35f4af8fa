"""Without a secret, a job uses only a store that restricts its writers."""

import json
import os
import socket
import stat
import subprocess
import sys

import pytest

import cachekit
from cachekit.admin.target import Target
from cachekit.config import settings
from cachekit_plugins.stores.redis import redis_url
from scripts.redis_server import wait_until
from tests.helpers import FILES, counters, load, save

SECRET = "the fleet's own secret"


@pytest.fixture
def by_name(monkeypatch):
    """Makes `cache` the name of a server elsewhere. It is in fact on loopback."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda host, *rest: resolve(host.replace("cache", "127.0.0.1"), *rest),
    )


@pytest.fixture(params=["redis", "0777", "1777", "a subfolder", "umask", "gs", "az"])
def open_url(request, by_name, tmp_path, monkeypatch):
    if request.param == "redis":
        return f"redis://cache:{request.getfixturevalue('server').port}"
    if request.param in ("gs", "az"):
        server = request.getfixturevalue("start_bucket")(request.param)
        endpoint = f"http://cache:{server.server_port}"
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", f"BlobEndpoint={endpoint}/account")
        monkeypatch.setenv("no_proxy", "cache")
        return server.url
    folder = tmp_path / "open"
    if request.param == "umask":
        return f"file://{folder}?umask=000"
    (folder / "00").mkdir(parents=True)
    folder.chmod({"0777": 0o777, "1777": 0o1777}.get(request.param, 0o755))
    (folder / "00").chmod(0o777 if request.param == "a subfolder" else 0o755)
    return str(folder)


def test_it_is_neither_read_nor_written(open_url, new_cache, said, cli):
    assert save(new_cache(open_url, trust_network=True), "planted") and said() == []
    job = new_cache(open_url)
    job.session.prefetcher.start_program("a")
    assert load(job, "planted") is None and not save(job)
    job.close()

    (warning,) = said()
    assert all(word in warning for word in ("secret", "password", "CACHEKIT_TRUST_NETWORK=1"))
    assert counters(job)["miss_reasons"] == {"store_unavailable": 1}
    assert cli("ls", "--json", "--url", open_url).names == ["planted"]


@pytest.mark.parametrize("remedy", [{"secret": SECRET}, {"trust_network": True}])
def test_a_remedy_lets_it_serve(open_url, new_cache, said, remedy):
    assert save(new_cache(open_url, **remedy))
    assert load(new_cache(open_url, **remedy)) == FILES and said() == []


def test_copy_does_not_pass_on_what_a_stranger_wrote(
    open_url, new_cache, cli, monkeypatch, tmp_path
):
    save(new_cache(open_url, trust_network=True), "planted")
    save(new_cache(open_url, secret=SECRET), "signed")
    monkeypatch.setenv("CACHEKIT_SECRET", SECRET)
    assert cli("copy", open_url, tmp_path / "trusted").code == 1
    assert cli("ls", "--json", "--url", tmp_path / "trusted").names == ["signed"]


@pytest.mark.parametrize(
    ("url", "is_restricted"),
    [
        *((f"redis://{host}", True) for host in ("LOCALHOST", "127.1.2.3", "[::1]", ":pw@cache")),
        ("redis://[::ffff:127.0.0.1]", True),
        ("redis://cache?password_file=/run/token", True),
        ("rediss://cache?ssl_certfile=/client.crt", True),
        ("unix:///run/redis.sock", True),
        *((f"redis://{host}", False) for host in ("10.0.0.1", "localhost.example", "job:@cache")),
        ("redis://127.0.0.1.example", False),
        ("redis://cache?password=", False),
        ("rediss://cache?ssl_ca_certs=/ca.crt", False),
        ("redis+sentinel://one,two/primary?sentinel_password=pw", False),
    ],
)
def test_which_redis_urls_restrict_their_writers(url, is_restricted):
    assert Target.open(url).store.restricts_writers() is is_restricted


def test_pytorchs_own_variables_name_an_open_store_too():
    environ = {"TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "1", "TORCHINDUCTOR_REDIS_HOST": "cache"}
    chosen = settings.load(environ)
    assert chosen.needs_restricted_writers and not redis_url.parse(chosen.url).is_local


def test_a_node_on_loopback_does_not_vouch_for_nodes_elsewhere(cluster, by_name, new_cache, said):
    for node in cluster:
        node.client().config_set("cluster-announce-hostname", "cache")
        node.client().config_set("cluster-preferred-endpoint-type", "hostname")
    wait_until(
        lambda: all(
            str(n.client().execute_command("CLUSTER NODES")).count("cache") == 3 for n in cluster
        )
    )
    job = new_cache(cluster[0].url)
    assert sum(save(job, str(number)) for number in range(9)) < 9
    assert [node.client().dbsize() for node in cluster[1:]] == [0, 0]
    assert "CACHEKIT_TRUST_NETWORK" in said()[0]


def test_doctor_tries_to_write_with_no_credentials(server, by_name, cli, monkeypatch):
    def writers():
        checks = cli("doctor", "--json", "--url", f"redis://job:pw@cache:{server.port}").json
        return next(check["status"] for check in checks["checks"] if check["name"] == "writers")

    monkeypatch.setattr("cachekit.admin.doctor._layers", lambda _: [])  # They import torch.
    admin = server.client()
    admin.execute_command("ACL SETUSER job on >pw ~* +@all")
    assert writers() == "problem" and admin.dbsize() == 0
    admin.execute_command("ACL SETUSER default off")
    assert writers() == "ok"


def test_one_command_makes_a_private_secret_and_never_replaces_it(cli, tmp_path):
    path = tmp_path / "a folder" / "secret"
    assert cli("secret", path).out == f"export CACHEKIT_SECRET_FILE='{path}'\n"
    secret = settings.load({"CACHEKIT_SECRET_FILE": str(path)}).secret
    assert len(secret) == 64 and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert cli("secret", path).code == 1 and path.read_bytes().strip() == secret


CHILD = "import os; from cachekit.config.settings import load; s = load(os.environ); "
CHILD += "print(s.url, s.secret.decode())"


@pytest.mark.parametrize(
    "url",
    ["redis://:hunter2@127.0.0.1:1/3", "redis://127.0.0.1:1?password=hunter2&db=3"],
    ids=["before", "option"],
)
def test_children_get_passwords_that_their_environment_does_not_show(url, tmp_path):
    parent = f"import cachekit, json, os; cachekit.enable({url!r}, secret={SECRET!r}); "
    again = "import cachekit, json, os; cachekit.enable('redis://:other@127.0.0.1:1'); "

    def run(program, environ):
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=environ, capture_output=True, text=True).stdout

    dump = "print(json.dumps(dict(os.environ)))"
    # Each parent has ended by the time that its child starts.
    handed_on = run(parent + dump, os.environ | {"TMPDIR": str(tmp_path)})
    left = b"".join(path.read_bytes() for path in tmp_path.glob("cachekit-*"))
    assert left and not any(it in handed_on or it.encode() in left for it in ("hunter2", SECRET))
    assert run(CHILD, json.loads(handed_on)) == f"{url} {SECRET}\n"
    assert SECRET in run(CHILD, json.loads(run(again + dump, json.loads(handed_on))))


def test_a_child_that_cannot_read_them_stays_off(tmp_path, monkeypatch):
    cachekit.enable(tmp_path / "store", secret=SECRET)
    environ = dict(os.environ)
    os.remove(environ["CACHEKIT_WITHHELD"].partition(":")[2])
    with pytest.raises(settings.UnsafeEnvironment, match="use a secret_file"):
        settings.load(environ)


def test_a_child_may_pass_its_variables_to_enable():
    url = "redis://:hunter2@127.0.0.1:1"
    cachekit.enable(url, secret=SECRET)
    arguments = {name: os.environ[settings.variable(name)] for name in ("url", "secret")}
    chosen = settings.load(dict(os.environ), arguments)
    assert (chosen.url, chosen.secret) == (url, SECRET.encode())


def test_a_variable_that_the_user_has_set_is_left_as_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEKIT_SECRET", SECRET)
    cachekit.enable(tmp_path, secret=SECRET)
    assert os.environ["CACHEKIT_SECRET"] == SECRET
