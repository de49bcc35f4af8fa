"""The tutorial's plugin, installed as a distribution of its own."""

import shutil
import subprocess
import sys

import msgpack
import pytest

from scripts.machines import PROJECT
from tests.helpers import assert_warm

EXAMPLE = PROJECT / "examples" / "plugin"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    install = ["install", "-q", "--no-index", "--no-build-isolation", "--target", folder / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
    return folder / "site"


def test_its_rule_carries_its_own_handle(machine, site, tmp_path):
    blob = tmp_path / "blob"
    write = (
        "import cachekit, example_plugin, sys\n"
        "scratch = example_plugin.Scratch(64)\n"
        "open(sys.argv[1], 'wb').write(cachekit.dumps({'a': [scratch], 'b': scratch}))"
    )
    read = (
        "import cachekit, probe, sys\n"
        "got = cachekit.loads(open(sys.argv[1], 'rb').read())\n"
        "scratch = got['b']\n"
        "probe.report(found=[scratch.size, scratch.file.writable(), got['a'][0] is scratch])"
    )
    not_installed = machine(PYTHONPATH=EXAMPLE).run(["-B", "-c", write, blob], check=False)
    assert "dict['b'].file: an open file" in not_installed.stderr

    machine(PYTHONPATH=site).run(["-c", write, blob])
    assert msgpack.unpackb(blob.read_bytes())["header"]["stripped"] == {"example.scratch": 1}
    assert machine(PYTHONPATH=site).run(["-c", read, blob]).report["found"] == [64, True, True]


def test_its_store_keeps_the_contract_and_serves_a_job(machine, site, tmp_path):
    tester = machine(PYTHONPATH=site, CACHEKIT_URL="")
    tester.run(["-m", "pytest", "-q", tester.copy_in(EXAMPLE / "test_example_plugin.py")])

    settings = {"PYTHONPATH": site, "CACHEKIT_URL": f"sqlite://{tmp_path}/cache.db"}
    machine(**settings).play("matmul")
    assert_warm(machine(**settings).play("matmul"))


def start_jit(machine, before):
    program = (
        f"{before}\nimport probe, sys, tinyjit\n"
        "assert tinyjit.jit('x * x + 1')(3.0) == 10.0 and 'torch._dynamo' not in sys.modules\n"
        "probe.report()"
    )
    return machine.start(["-c", program])


def builds(run):
    return sum("-shared" in command for command in run.compiler_runs)


@pytest.fixture
def jit(machine, site):
    def run(before="import torch", check=True, **env):
        new = machine(**{"PYTHONPATH": site, **env})
        return new.finish(start_jit(new, before), check=check)

    return run


def test_its_layer_loads_from_the_variable_whatever_is_imported_first(jit, site, tmp_path):
    assert builds(jit()) == 1
    for run in map(jit, ("import torch", "import tinyjit, torch")):
        assert (builds(run), run.count("tinyjit", "hits"), run.warnings) == (0, 1, [])
    # Most real compilers import torch themselves, in the middle of their own import.
    importing = shutil.copytree(site, tmp_path / "importing")
    (importing / "tinyjit.py").write_text("import torch\n" + (site / "tinyjit.py").read_text())
    assert [builds(jit("", PYTHONPATH=importing)) for _ in range(2)] == [1, 0]


def test_its_layer_misses_on_another_cpu_obeys_the_switches_and_fails_the_gate(jit, tmp_path):
    gated = jit(CACHEKIT_REQUIRE_WARM=1, check=False)
    assert gated.returncode == 1 and "(tinyjit) missed" in gated.stderr and builds(gated) == 0
    assert [builds(jit()), builds(jit(CACHEKIT_REQUIRE_WARM=1))] == [1, 0]

    (cpu := tmp_path / "cpuinfo").write_text("flags: sse2\n")
    on_another = f"from cachekit_plugins.fingerprints import host; host.CPU_INFO = {str(cpu)!r}"
    run = jit(f"{on_another}; import torch", CACHEKIT_EXPLAIN=1)
    assert builds(run) == 1 and "cache miss, cpu_flags: -" in run.warnings[0]

    run = jit(TORCHINDUCTOR_FORCE_DISABLE_CACHES=1)
    assert builds(run) == 1 and run.count("tinyjit", "bypass_reasons") == {"switched_off": 1}
    assert builds(jit(CACHEKIT_DISABLE_LAYERS="tinyjit")) == 1


def test_its_layer_builds_once_for_a_fleet(machine, site, server, tmp_path):
    (meeting := tmp_path / "meeting").mkdir()
    together = (
        "import os, pathlib, time, torch, tinyjit\n"
        f"(meeting := pathlib.Path({str(meeting)!r})).joinpath(str(os.getpid())).touch()\n"
        "while len(os.listdir(meeting)) < 4: time.sleep(0.005)"
    )
    settings = {"PYTHONPATH": site, "CACHEKIT_URL": server.url, "CACHEKIT_TIMEOUT": 60}
    fleet = [machine(**settings) for _ in range(4)]
    started = [start_jit(member, together) for member in fleet]
    runs = [member.finish(job) for member, job in zip(fleet, started, strict=True)]
    assert sorted(map(builds, runs)) == [0, 0, 0, 1]
