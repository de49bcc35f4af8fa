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
def url(request, store_url, monkeypatch):
    """Redis, unless the test is given another kind of store by `every_store`."""
    chosen = store_url(getattr(request, "param", "redis-server"))
    monkeypatch.setenv("CACHEKIT_URL", chosen)
    return chosen
