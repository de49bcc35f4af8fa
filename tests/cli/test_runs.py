"""The records of runs, and the commands that read them."""

import html.parser
import json
import time

import pytest

from cachekit.admin.target import Target
from cachekit.format import entry
from cachekit.format.header import make_header
from cachekit.reporting import run_record
from tests.helpers import load, save

every_store = pytest.mark.parametrize(
    "url", ["directory", "redis-server", "cluster", "s3"], indirect=True
)
HOSTILE = "</svg><script>alert(1)</script> $x^$ \x1b[31m 模型"


@pytest.fixture
def run(url, new_cache):
    def one(*names, **settings):
        cache = new_cache(url, **settings)
        for name in names:
            if load(cache, name) is None:
                save(cache, name, seconds=5)
        cache.close()

    return one


@every_store
def test_runs_stats_and_explain_take_labels_and_times(url, run, cli, monkeypatch):
    assert cli("runs", "--json").json == [] and "No run is on record" in cli("runs").out
    with monkeypatch.context() as earlier:
        earlier.setattr("cachekit.reporting.run_log.time.time", lambda now=time.time: now() - 7200)
        run("a", labels="release=one")
    run("a", "b", labels="release=two")
    run("a", labels="release=two", mode="read-only")

    two, one = cli("runs", "--json").json
    assert [(r["labels"]["release"], r["hits"], r["misses"]) for r in (one, two)] == [
        ("one", 0, 1),
        ("two", 1, 1),
    ]
    for narrowed in (["--label", "release=two"], ["--since", "1h"]):
        assert cli("runs", "--json", *narrowed).json == [two]
        stats = cli("stats", "--json", *narrowed).json
        assert (stats["entries"], stats["hits"], stats["misses"]) == (2, 1, 1)
        assert cli("explain", "--json", "--last", 5, *narrowed).names == ["b"]
    assert cli("runs", two["id"][:6], "--json").json == cli("runs", "--limit", 1, "--json").json
    assert "5.0 s: b (test)" in cli("runs", two["id"]).out
    assert two["id"][:8] in cli("runs").out.splitlines()[1]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["runs", "zzz"], 1, "no run in"),
        (["runs", "--since", "soon"], 2, "--since"),
        (["runs", "--label", ""], 2, "a filter is empty"),
        (["runs", "abc", "--since", "1h"], 2, "not both"),
        (["explain", "abc", "--label", "a=b"], 2, "not both"),
        (["report", "no/such/folder/out.html"], 1, "cannot write no/such/folder"),
    ],
)
def test_bad_input_is_named(url, cli, arguments, code, cause):
    result = cli(*arguments)
    assert result.code == code and cause in result.err


def test_records_are_bounded_and_the_stalest_makes_room(url, run, cli, server, monkeypatch):
    monkeypatch.setattr(run_record, "SLOTS", 3)
    for number in range(6):
        run("a", labels=f"n={number}")
    assert [record["labels"]["n"] for record in cli("runs", "--json").json] == ["5", "4", "3"]
    redis = server.client()
    assert all(0 < redis.ttl(key) <= 14 * 86400 for key in redis.keys("*:hint:run:*"))
    assert all(redis.strlen(key) < 2000 for key in redis.keys("*:hint:run:*"))


def test_forged_damaged_and_old_records_are_skipped(url, run, cli, tmp_path):
    run("a")
    (sound,) = cli("runs", "--json").json
    store, slot = Target.open().store, f"{run_record.prefix('default')}x{{}}".format
    changes = [{"hits": "many"}, {"hits": -1}, {"time": 1e11}, {"time": 5.0}, {"labels": [1]}]
    changes += [{"seconds": {**sound["seconds"], "saved": float("nan")}}, {"kinds": {"a": {}}}]
    contents = [*(json.dumps(sound | change) for change in changes), "[]", "{", "[" * 50_000]
    for number, text in enumerate(contents):
        header = make_header(slot(number), "run", "")
        store.put(slot(number), entry.encode(header, {"run.json": text.encode()}, None, 10**6), 60)
    store.put(slot("junk"), b"junk", 60)
    assert cli("runs", "--json").json == [sound]
    assert cli("report", tmp_path / "out.html").code == cli("verify").code == 0


def test_a_report_file_holds_the_same_record_and_a_bad_path_costs_a_warning(
    url, run, cli, tmp_path, said
):
    run("a", report=tmp_path / "new" / "run-{pid}.json")
    (file,) = (tmp_path / "new").iterdir()
    record = json.loads(file.read_text())
    assert record.pop("gate") == {"on": False, "failures": []}
    assert [record] == cli("runs", "--json").json and "{" not in file.name
    run("a", report=file / "inside a file")
    (warning,) = said()
    assert "cannot write CACHEKIT_REPORT" in warning


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


@every_store
def test_the_page_is_whole_in_itself_and_labels_stay_text(url, run, cli, tmp_path):
    out = tmp_path / "out.html"
    assert cli("report", out).code == 0
    assert "No run is on record" in Page(out).text and "Nothing is stored" in Page(out).text
    run(HOSTILE, labels={"_team": HOSTILE.replace("\x1b", "")})
    assert cli("report", out).err == ""
    page = Page(out)
    assert page.tags.count("svg") == 2 and "script" not in page.tags
    assert all(link.startswith("#") for link in page.links)
    assert page.text.count("_team=</svg><script>") == 4 and "\\x1b[31m 模型 (test)" in page.text
    shown = cli("runs", cli("runs", "--json").json[0]["id"]).out
    assert "\x1b" not in shown and max(map(len, shown.splitlines())) <= 80
