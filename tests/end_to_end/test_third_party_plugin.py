import shutil
import subprocess
import sys

import msgpack

from scripts.machines import PROJECT


def test_an_installed_plugin_adds_a_rule_for_its_own_handle(machine, tmp_path):
    source = shutil.copytree(PROJECT / "tests" / "example_plugin", tmp_path / "source")
    install = ["install", "-q", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)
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

    merely_importable = machine(PYTHONPATH=PROJECT / "tests" / "example_plugin")
    assert (
        "dict['b'].file: an open file"
        in merely_importable.run(["-c", write, blob], check=False).stderr
    )

    machine(PYTHONPATH=tmp_path / "site").run(["-c", write, blob])
    assert msgpack.unpackb(blob.read_bytes())["header"]["stripped"] == {"example.scratch": 1}
    run = machine(PYTHONPATH=tmp_path / "site").run(["-c", read, blob])
    assert run.report["found"] == [64, True, True]
