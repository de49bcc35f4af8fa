"""The reporter and its log need nothing but settings."""

import json
import re

import pytest

from cachekit import CachekitError, Event
from cachekit.config import settings
from cachekit.reporting.counters import Counters
from cachekit.reporting.reporter import Reporter
from tests.helpers import load, save


def reporter(observe=lambda event: None, **arguments):
    return Reporter(settings.load({}, arguments), Counters(), observe)


def parse(line):
    _, _, event_type, pairs = line.split(" ", 3)
    fields = re.findall(r'(\w+)=("(?:[^"\\]|\\.)*"|\d+)', pairs)
    return {"type": event_type, **{name: json.loads(value) for name, value in fields}}


def test_optional_work_that_fails_warns_once_or_in_strict_mode_raises(said):
    seen = []
    lenient = reporter(seen.append)
    for _ in range(2):
        with lenient.suppress_errors("fx", "describe a graph"):
            raise KeyError("name")
    assert said() == ["cachekit: could not describe a graph: KeyError: 'name'."]
    assert lenient.counters.snapshot()["faults"] == len(seen) == 2
    with pytest.raises(CachekitError), reporter(strict=True).suppress_errors("fx", "go on"):
        raise KeyError


def test_the_log_has_a_line_for_each_lookup_upload_and_fault(new_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer, broken = new_cache(log="my log"), new_cache("redis://:hunter2@a:port", log="my log")
    monkeypatch.chdir("/")
    load(writer), save(writer), load(writer), load(broken, "other")

    text = (tmp_path / "my log").read_text()
    miss, upload, hit, fault, lost = map(parse, text.splitlines())
    assert [line["type"] for line in (miss, upload, hit, fault)] == [
        "miss",
        "upload",
        "hit",
        "fault",
    ]
    assert (miss["reason"], lost["reason"]) == ("absent", "store_unavailable")
    assert miss["key"] == hit["key"] and hit["name"] == "example" and hit["size"] == upload["size"]
    assert "hunter2" not in text


@pytest.mark.parametrize("typed", ["stderr", " STDERR\n", "1", True])
def test_a_name_stays_on_its_line(capsys, typed):
    name = 'two\nlines \x1b[2J" size=1 \u2028'
    reporter(log=typed).emit(Event("hit", "fx", name=name))
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable() and parse(line) == {"type": "hit", "kind": "fx", "name": name}


def test_a_log_that_cannot_be_written_costs_one_warning(tmp_path, said):
    unlucky = reporter(log=tmp_path / "no such folder" / "log")
    for _ in range(2):
        unlucky.emit(Event("hit"))
    (warning,) = said()
    assert "CACHEKIT_LOG" in warning and unlucky.counters.snapshot()["hits"] == 2
