"""The first release writes, and this one reads."""

import os
import subprocess

import pytest

from scripts.machines import PROJECT
from tests.conftest import QUICK
from tests.layers.graphs import graph_programs
from tests.playing import play, served_by, version

FIRST_RELEASE = "5658386"
PLAIN = {
    "inference": "f = lambda x: x.cos() @ x.T",
    "training": "n = nn.Linear(4, 4)\nf = lambda x: n(x).tanh()\nrun = gradient",
    "dynamic shapes": "OPTIONS = {'dynamic': True}\nf = lambda x: x.cos().sum(0)",
    "one of several ranks": graph_programs.FOR_ALL_RANKS["plain graph"],
}
EVERY_CASE = graph_programs.CONDITIONS | graph_programs.RULES | graph_programs.RANKS
FAULTY = [
    *("returned float", "float as eps", "frozen 0-d parameter", "another program's size guard"),
    *("op in a namespace of torch", "override of an ATen kernel", "untraced call in a checkpoint"),
    *("singledispatch", "nested subclass", "slice of a DTensor", "rank in a pass"),
]


def test_its_plain_graphs_still_hit_and_its_wrong_ones_do_not(machine, tmp_path):
    archive = subprocess.run(
        ["git", "archive", FIRST_RELEASE, "cachekit", "plugins"], cwd=PROJECT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the project's git history")
    released = tmp_path / "released"
    released.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=released, check=True)
    sources = PLAIN | {name: EVERY_CASE[name][1] for name in FAULTY}
    before, after = ([(n, version(text, side)) for n, text in sources.items()] for side in (0, 1))

    path = os.pathsep.join(map(str, (released, released / "plugins", QUICK["PYTHONPATH"])))
    play(machine, before, PYTHONPATH=path)
    results = dict(zip(sources, play(machine, after).report["results"], strict=True))
    assert [name for name, result in results.items() if result["got"] != result["eager"]] == []
    assert {name: served_by(results[name]) for name in PLAIN} == dict.fromkeys(PLAIN, "aot")
