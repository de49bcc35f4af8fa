import contextlib
import functools
import importlib.util
import itertools
import os
import shutil
import sys
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import cachekit
from cachekit import plugin_manager
from cachekit.config import settings as cache_settings
from cachekit.engine.facade import CacheFacade
from cachekit.testing import cachekit_fakeredis  # noqa: F401 - a fixture
from cachekit.util import messages
from scripts import redis_server, s3_server
from scripts.buckets.bucket_server import BucketServer
from scripts.buckets.bucket_state import Quirks
from scripts.jits import jit_machines
from scripts.machines import Machine
from scripts.nullgpu import build, device_log
from tests import forks

PROGRAMS = Path(__file__).parent / "programs"
QUICK = {"TORCHINDUCTOR_VEC_ISA_OK": 1, "PYTHONPATH": Path(__file__).parent / "startup"}
IN_PROCESS = {"TORCHINDUCTOR_COMPILE_THREADS": 1}
REQUIREMENTS = (
    *("redis-server", "valkey-server", "minio", "triton", "null-gpu", "gpu"),
    *("vllm", "nvcc", "jits", "promtool", "user-namespaces", "git-history"),
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        choices=REQUIREMENTS,
        help="fail, not skip, the tests that need this when it is missing",
    )
    parser.addoption(
        "--may-lack",
        action="append",
        default=[],
        choices=REQUIREMENTS,
        help="skip the tests that need this, and fail any that is skipped for another reason",
    )


def fail_an_unexpected_skip(report, config):
    if report.skipped and (may_lack := config.getoption("--may-lack")):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason.partition(",")[0] not in [f"needs {it}" for it in may_lack]:
            report.outcome, report.longrepr = "failed", f"it must not be skipped here: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return fail_an_unexpected_skip((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_an_unexpected_skip((yield), collector.config)


def pytest_collection_modifyitems(items):
    for item in items:
        if {"machine", "replica", "players"} & {*item.fixturenames}:
            item.add_marker("compiles")
        if "null_machine" in item.fixturenames:
            item.add_marker("gpu")


@pytest.fixture(scope="session")
def need(request):
    def skip_without(requirement, present, why=""):
        if present:
            return
        if requirement in request.config.getoption("--require"):
            pytest.fail(f"{requirement} is required, and missing{why}")
        pytest.skip(f"needs {requirement}{why}")

    return skip_without


@pytest.fixture(scope="session")
def triton(need):
    need("triton", importlib.util.find_spec("triton"))


@pytest.fixture(autouse=True)
def clean_process(monkeypatch, tmp_path):
    """No test sees the developer's settings or caches, nor what another test was warned of."""
    for name in list(os.environ):
        if name.startswith(("CACHEKIT_", "TORCHINDUCTOR_", "TRITON_", "AWS_", "AZURE_", "GOOGLE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    for name, value in s3_server.environment(port=1).items():  # Nothing listens there.
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(messages, "_said", {})
    yield
    cachekit.disable()


@pytest.fixture
def said(capsys):
    """Call it for the lines that cachekit has written to stderr since the last call."""
    return lambda: [ln for ln in capsys.readouterr().err.splitlines() if ln.startswith("cachekit")]


@pytest.fixture
def start_redis(need, tmp_path):
    need("redis-server", redis_server.is_installed())
    servers = []

    def start(*options, program="redis-server"):
        need(program, redis_server.is_installed(program))
        folder = tmp_path / f"redis{len(servers)}"
        servers.append(redis_server.RedisServer(folder, *map(str, options), program=program))
        return servers[-1].start()

    yield start
    for server in servers:
        server.kill()


@pytest.fixture
def server(start_redis):
    return start_redis()


@pytest.fixture
def cluster(need, tmp_path):
    need("redis-server", redis_server.is_installed())
    with redis_server.cluster(tmp_path, "--cluster-require-full-coverage", "no") as nodes:
        yield nodes


@pytest.fixture(scope="session")
def minio(need, tmp_path_factory):
    need("minio", shutil.which(s3_server.PROGRAM))
    with s3_server.S3Server(tmp_path_factory.mktemp("minio")) as started:
        yield started


@pytest.fixture
def bucket(minio, clean_process, monkeypatch):
    """The URL of an empty prefix in a real S3 server's bucket."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{minio.port}")
    return f"s3://{s3_server.BUCKET}/{uuid.uuid4().hex}/a team"


@pytest.fixture
def start_bucket(clean_process, monkeypatch):
    """Call it with a scheme and some quirks, for a server to which the libraries are pointed."""
    with contextlib.ExitStack() as stack:

        def start(scheme="s3", tls=None, **quirks):
            started = stack.enter_context(BucketServer(scheme, Quirks(**quirks), tls))
            for name, value in started.environment().items():
                monkeypatch.setenv(name, value)
            return started

        yield start


@pytest.fixture
def store_url(request, tmp_path):
    """Call it with a kind of store, for the URL of an empty one."""
    makers = {
        "directory": lambda: str(tmp_path / "store"),
        "redis-server": lambda: request.getfixturevalue("server").url,
        "cluster": lambda: request.getfixturevalue("cluster")[0].url,
        "s3": lambda: request.getfixturevalue("bucket"),
        "gcs": lambda: request.getfixturevalue("start_bucket")("gs").url,
        "azure": lambda: request.getfixturevalue("start_bucket")("az").url,
    }
    return lambda kind: makers[kind]()


@pytest.fixture
def new_cache(tmp_path, monkeypatch):
    """Makes a `Cache` on a new, empty local disk, without attaching it to torch."""
    caches = []

    def make(url=None, *, extra_plugins=(), same_disk=False, **arguments):
        if not same_disk:
            monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / f"disk{len(caches)}"))
        chosen = cache_settings.load({}, {"url": url or tmp_path / "store", **arguments})
        from cachekit_plugins import fingerprints, handles, stores

        caches.append(
            CacheFacade(
                chosen,
                plugin_manager.PluginManager([stores, handles, fingerprints, *extra_plugins]),
            )
        )
        return caches[-1]

    yield make
    for cache in caches:
        cache.close()


class ProgramMachine(Machine):
    fork_servers, number = None, 0

    def start(self, arguments, **env):
        """Start a script in a fork, if that makes no difference to it."""
        is_script = str(arguments[0]).endswith(".py") and self.python == sys.executable
        if not (is_script and self.fork_servers and forks.can_fork(self.env | env)):
            return super().start(arguments, **env)
        self._reset()
        return self.fork_servers.start(self, arguments, self.env | env, self.number)

    def play(self, program, *arguments, **env):
        """Run one of `tests/programs`."""
        return self.run([f"{program}.py", *map(str, arguments)], **env)


@pytest.fixture(scope="session")
def headers(tmp_path_factory):
    """One folder of precompiled headers for all machines, and for all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "headers"
    folder.mkdir(exist_ok=True)
    return folder


def borrow_headers(machine, headers):
    inductor = machine.root / "tmp" / f"torchinductor_{machine.root.name}"
    inductor.mkdir()
    (inductor / "precompiled_headers").symlink_to(headers)


@pytest.fixture(scope="session")
def fork_servers(tmp_path_factory, headers):
    root = tmp_path_factory.mktemp("forks")
    servers = forks.ForkServers(root, lambda host: borrow_headers(host, headers))
    yield servers
    servers.close()


def machine_maker(folder, headers, fork_servers):
    numbers = itertools.count()

    def make(*, quick=True, forked=True, python=sys.executable, **env):
        defaults = {"CACHEKIT_URL": folder / "store", **(QUICK if quick else {})}
        chosen = {name: str(value) for name, value in {**defaults, **env}.items() if value}
        new = ProgramMachine(
            folder / f"machine{(number := next(numbers))}", chosen, python, "-O0" if quick else ""
        )
        for name in [name for name, value in env.items() if value is None]:
            new.env.pop(name, None)
        shutil.copytree(PROGRAMS, new.root / "work", dirs_exist_ok=True)
        if quick:
            borrow_headers(new, headers)
        if quick and forked and not env.keys() & QUICK.keys():
            new.fork_servers, new.number = fork_servers, number
        return new

    return make


@pytest.fixture
def machine(tmp_path, headers, fork_servers):
    """Makes empty machines that share a directory store, unless given another `CACHEKIT_URL`.

    A `quick` one compiles sooner: it skips ISA probes and optimisation, and borrows a header. It
    still runs the compiler to find that header, so a miss cannot pass for a hit. Unless `forked` is
    False, it also skips the import of torch. A variable that is given as None is unset.
    """
    return machine_maker(tmp_path, headers, fork_servers)


@pytest.fixture(scope="session")
def written_store(tmp_path_factory, headers, fork_servers):
    @functools.cache
    def write(*program):
        folder = tmp_path_factory.mktemp("writer")
        writer = machine_maker(folder, headers, fork_servers)()
        writer.number = 1  # A test's first machine then comes from the other fork server.
        writer.play(*program)
        return folder / "store"

    return write


@pytest.fixture
def fill_store(written_store, machine, tmp_path):
    """Call it with a program, to start from the store that a writer of that program leaves."""
    return lambda *program: shutil.copytree(written_store(*program), tmp_path / "store")


@pytest.fixture
def null_machine(machine, need):
    """Each has two devices. The test fails if the null GPU refuses a call."""
    logs = []

    def make(*, devices="90,90", **env):
        reason = build.why_unavailable()
        need("null-gpu", reason is None, f", which {reason}")
        new = machine(**IN_PROCESS | build.environment(devices) | env)
        logs.append(new.root / "gpu.log")
        new.env.setdefault("NULLGPU_LOG", str(logs[-1]))
        new.env.pop("CUDA_VISIBLE_DEVICES", None)
        return new

    yield make
    assert [
        event for log in logs for event in device_log.read(log) if event["event"] == "error"
    ] == []


@pytest.fixture
def jit_machine(machine, need):
    """A null GPU with a real toolkit."""

    def make(*, devices="90", **env):
        need("null-gpu", build.why_unavailable() is None)
        need("nvcc", jit_machines.toolkit())
        return jit_machines.equip(machine(**env), devices)

    return make
