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
