"""A fleet that may write no entry leaves its records in a store or in files."""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

import cachekit
from cachekit import Event
from cachekit.admin.target import Target
from cachekit.config import settings
from scripts import s3_server
from scripts.machines import PROJECT
from scripts.redis_server import free_port
from tests.cli.test_runs import Page
from tests.helpers import documented_user, load, save

every_store = pytest.mark.parametrize(
    "url", ["directory", "redis-server", "cluster", "s3", "gcs", "azure"], indirect=True
)
MANUAL = (PROJECT / "docs" / "operations.md").read_text()


@pytest.fixture
def read(url, new_cache):
    """The store holds "a". Call this to run a read-only job that looks up some names."""
    save(builder := new_cache(url, labels="role=builder"), "a", seconds=5)
    builder.close()

    def run(*names, store=url, **chosen):
        cache = new_cache(store, **{"mode": "read-only", "labels": "role=fleet", **chosen})
        for name in names:
            load(cache, name)
            cache.session.run_publisher.publish()
        cache.close()

    return run


def entries_of(url):
    return sorted(name for name in Target.open(url).names() if ":hint:run:" not in name)


@every_store
def test_its_runs_are_in_each_command_and_count_once(url, read, cli, tmp_path, said):
    before = entries_of(url)
    read("a", "b", report=url)
    read("a", report=url)
    assert said() == []
    assert [(run["hits"], run["misses"]) for run in cli("runs", "--json").json[:2]] == [
        (1, 0),
        (1, 1),
    ]
    for narrowed in ([], ["--label", "role=fleet"]):
        stats = cli("stats", "--json", *narrowed).json
        assert (stats["runs"], stats["hits"], stats["misses"]) == (2, 2, 1)
        assert sum(stats["lookups"].values()) == 3 and stats["lookup_seconds"] > 0
    assert cli("report", out := tmp_path / "out.html").code == 0 and "role=fleet" in Page(out).text
    assert [name for name in entries_of(url) if ":hint:counters" not in name] == [
        name for name in before if ":hint:counters" not in name
    ]


def test_a_job_that_writes_counts_once_in_each_store(url, read, cli, tmp_path):
    other = (tmp_path / "other").as_uri()
    read("a", mode="read-write", report=url.replace("redis://", "valkey://"))
    read("a", mode="read-write", report=other)
    assert [cli("stats", "--json", "--url", it).json["hits"] for it in (url, other)] == [2, 1]
    for place in (other, tmp_path / "other"):
        assert len(cli("runs", "--json", "--records", place).json) == 2
        assert len(cli("runs", "--json", "--records", place, "--url", "./none").json) == 1


def test_files_are_read_with_a_store_and_without_one(url, read, cli, tmp_path, monkeypatch):
    folder = tmp_path / "records [1]"
    for names in (["a"], ["a", "b"]):
        read(*names, report=folder / "{id}" / "run.json")
    assert cli("runs", "--json").json == []
    for has_store in (True, False):
        for place in (folder, folder / "{id}" / "run.json"):
            assert (
                len(runs := cli("runs", "--json", "--records", place, "--records", folder).json)
                == 2
            )
            stats = cli("stats", "--json", "--records", place).json
            assert (stats["entries"], stats["hits"], stats["misses"]) == (has_store, 2, 1)
        assert "b (test)" in cli("runs", runs[0]["id"], "--records", folder).out
        assert cli("explain", "--json", "--records", folder).names == ["b"]
        assert cli("report", out := tmp_path / "out.html", "--records", folder).code == 0
        assert "2 runs on record" in Page(out).text
        monkeypatch.delenv("CACHEKIT_URL", raising=False)


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"hits": "many"}', "[" * 50_000, "\udcff"])
def test_a_file_that_is_no_record_is_named(read, cli, tmp_path, text):
    read("a", report=tmp_path / "all" / "good.json")
    (bad := tmp_path / "all" / "bad.json").write_text(text, errors="surrogateescape")
    both, alone = (cli("runs", "--json", "--records", it) for it in (bad.parent, bad))
    assert len(both.json) == 1 and f"{bad} is left out" in both.err
    assert alone.code == 1 and "holds no record of a run" in alone.err


def test_bad_places_are_named(url, cli):
    assert "holds no record" in cli("stats", "--records", "nowhere").err
    assert "--records is empty" in cli("stats", "--records", "").err
    assert "no store serves" in cli("runs", "--records", "ftp://a").err
    refused = cli("check", "redis://:hunter2@a")
    assert "reads files" in refused.err and "hunter2" not in refused.err


@pytest.mark.parametrize("fault", ["refuses", "hangs", "unknown"])
def test_a_broken_store_for_records_costs_one_warning(read, said, fault):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if fault == "hangs" else free_port()
        scheme = "ftp" if fault == "unknown" else "redis"
        read("a", "b", report=f"{scheme}://:hunter2@127.0.0.1:{port}", timeout=0.2, strict=True)
    (warning,) = said()
    assert "cannot write CACHEKIT_REPORT" in warning and "hunter2" not in warning


def test_an_outage_of_the_entries_shows_in_another_store(url, read, cli):
    read("a", store=f"redis://127.0.0.1:{free_port()}", report=url)
    assert cli("stats", "--json").json["fault_reasons"] == {"store_unavailable": 1}


def test_its_password_is_withheld(tmp_path, cli, monkeypatch):
    cachekit.enable(tmp_path / "store", report=(report := "redis://:hunter2@127.0.0.1:1"))
    chosen = settings.load(os.environ)
    assert chosen.report == report and "hunter2" not in f"{chosen} {os.environ}"
    monkeypatch.setattr("cachekit.admin.doctor._layers", lambda _: [])
    assert "redis://***@127.0.0.1:1" in cli("doctor").out


def test_the_documented_user_writes_records_and_nothing_else(
    url, read, server, new_cache, cli, said
):
    server.client().execute_command(*documented_user("reporter", MANUAL))
    reporter = f"redis://reporter:PASSWORD@127.0.0.1:{server.port}"
    read("a", report=reporter, ttl="never")
    read("a", "b", report=reporter)
    assert said() == [] == server.client().acl_log()
    assert cli("stats", "--json").json["hits"] == len(cli("runs", "--json").json) == 2
    assert not save(new_cache(reporter), "forged") and cli("ls", "--json").names == ["a"]


def test_the_documented_policy_allows_records_and_nothing_else(
    bucket, minio, new_cache, cli, said, monkeypatch
):
    save(new_cache(bucket), "a")
    policy = re.search(r"```json\n(.*?)```", MANUAL, re.DOTALL)[1]
    policy = policy.replace("BUCKET/PREFIX", bucket.removeprefix("s3://"))
    granted = minio.client("sts").assume_role(
        RoleArn="arn:minio:iam:::role/fleet",
        RoleSessionName="fleet",
        Policy=policy.replace("BUCKET", s3_server.BUCKET),
    )["Credentials"]
    with monkeypatch.context() as fleet:
        fleet.setenv("AWS_ACCESS_KEY_ID", granted["AccessKeyId"])
        fleet.setenv("AWS_SECRET_ACCESS_KEY", granted["SecretAccessKey"])
        fleet.setenv("AWS_SESSION_TOKEN", granted["SessionToken"])
        reader = new_cache(bucket, mode="read-only", report=bucket)
        assert load(reader, "a")
        reader.close()
        assert said() == [] and not save(new_cache(bucket), "forged")
    assert cli("stats", "--json", "--url", bucket).json["hits"] == 1
    assert len(cli("runs", "--json", "--url", bucket).json) == 1
    assert cli("ls", "--json", "--url", bucket).names == ["a"]


def test_two_releases_have_two_legends_and_nothing_is_minus_zero(url, read, cli, tmp_path):
    for tail in ("one", "two"):
        read("b", report=url, labels=f"image=registry/{'x' * 110}-{tail}-{'y' * 60}")
    cli("report", out := tmp_path / "out.html")
    charts = "".join(re.findall(r"<svg.*?</svg>", out.read_text(), re.DOTALL))
    drawn = "".join(re.findall(r">([^<>]*)</text>", charts))
    assert drawn.count("-one-") == drawn.count("-two-") == 2
    assert "-0 s" not in Page(out).text and cli("stats", "--json").json["seconds_saved"] < 0


def test_the_example_alerts_fire_on_a_sick_fleet_and_only_then(
    url, read, new_cache, cli, need, tmp_path
):
    need("promtool", shutil.which("promtool"))

    def scrape():
        text = cli("stats", "--prometheus").out
        subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)
        samples = (it for family in text_string_to_metric_families(text) for it in family.samples)
        listed = ((it, ",".join(f'{k}="{v}"' for k, v in it.labels.items())) for it in samples)
        return {f"{sample.name}{{{labels}}}": sample.value for sample, labels in listed}

    scrapes = [scrape()]
    read("a", report=url, timeout=30)
    scrapes.append(scrape())
    load(sick := new_cache(url, mode="read-only", report=url), "a")
    sick.emit(Event("fault", "aot", reason="differs"))
    sick.emit(Event("fault", "aot", reason="damaged"))
    sick.session.reporter.run.note_latency(3.0)
    sick.session.reporter.run.phases._seconds["compiling"] += 600
    sick.close()
    scrapes.append(scrape())

    rules = PROJECT / "examples" / "alerts.yml"
    names = re.findall(r"alert: (\w+)", rules.read_text())
    firing = 'count(count by (alertname) (ALERTS{alertstate="firing"})) or vector(0)'
    series = [
        {"series": name, "values": " ".join(str(it.get(name, "_")) for it in scrapes)}
        for name in scrapes[-1]
    ]
    expected = [
        {"expr": firing, "eval_time": when, "exp_samples": [{"labels": "{}", "value": count}]}
        for when, count in (("1m", 0), ("2m", len(names)))
    ]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": expected}
    (file := tmp_path / "test.yml").write_text(
        json.dumps({"rule_files": [str(rules)], "tests": [case]})
    )
    assert len(names) == 4
    subprocess.run(["promtool", "test", "rules", file], check=True)
