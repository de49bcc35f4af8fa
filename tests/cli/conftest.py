import io
import json
from typing import NamedTuple

import pytest

from cachekit.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def names(self):
        return sorted(row["name"] for row in self.json)


@pytest.fixture
def cli(capsys, monkeypatch):
    def run(*arguments, typed=""):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in arguments])
        return Result(caught.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def url(request, tmp_path, monkeypatch):
    """Redis, unless the test is given another kind of store by `every_store`."""
    kind = getattr(request, "param", "redis-server")
    if kind == "directory":
        chosen = str(tmp_path / "store")
    else:
        servers = request.getfixturevalue("cluster" if kind == "cluster" else "server")
        chosen = (servers[0] if kind == "cluster" else servers).url
    monkeypatch.setenv("CACHEKIT_URL", chosen)
    return chosen
