"""An earlier release writes, and this one reads."""

import json
import os
import subprocess

import pytest
from typer.testing import CliRunner

from cachekit.cli import app
from scripts.machines import PROJECT
from tests.conftest import QUICK
from tests.layers.graphs import graph_programs, patch_programs
from tests.write_and_read import run_cases, served_by, version

RELEASES = ("5658386", "5f9db99")
SOURCES = {
    "plain": "torch._inductor.config.fallback_by_default = False\nf = lambda x: x.cos() @ x.T",
    "training": "n = nn.Linear(4, 4)\nf = lambda x: n(x).tanh()\nrun = gradient",
    "returned float": graph_programs.CONDITIONS["returned float"][1],
    # The writer's compiler is patched, and the reader's is not.
    "patched": patch_programs.RAN["wrapped post_grad_passes"],
}


@pytest.mark.parametrize("release", RELEASES)
def test_its_entries_open_and_its_graphs_miss_once(machine, tmp_path, need, release):
    archive = subprocess.run(
        ["git", "archive", release, "cachekit", "plugins"], cwd=PROJECT, capture_output=True
    )
    need("git-history", archive.returncode == 0)
    released = tmp_path / "released"
    released.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=released, check=True)
    before, after = ([(n, version(text, side)) for n, text in SOURCES.items()] for side in (0, 1))

    path = os.pathsep.join(map(str, (released, released / "plugins", QUICK["PYTHONPATH"])))
    run_cases(machine, before, PYTHONPATH=path, forked=False)
    verified = CliRunner().invoke(app, ["verify", "--json", "--url", str(tmp_path / "store")])
    found = json.loads(verified.stdout)
    assert verified.exit_code == 0 and found["checked"] > len(SOURCES) and not found["damaged"]

    first, second = (run_cases(machine, after).report["results"] for _ in range(2))
    assert all(result["got"] == result["eager"] for result in first + second)
    assert not any(map(served_by, first)) and all(map(served_by, second))
