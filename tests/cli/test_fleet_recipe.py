"""The manual's recipe "CI writes, the fleet reads", from a builder with one GPU to four ranks."""

from scripts.machines import PROJECT
from tests.cli.test_runs import Page
from tests.helpers import documented_user

MANUAL = "".join((PROJECT / "docs" / f"{it}.md").read_text() for it in ("deployment", "operations"))
BATCHES = (16, 3, 24, 40)


def test_one_builder_warms_four_read_only_ranks(url, server, null_machine, cli, tmp_path):
    def user(name):
        server.client().execute_command(*documented_user(name, MANUAL))
        return f"redis://{name}:PASSWORD@127.0.0.1:{server.port}"

    shared = {"CACHEKIT_SECRET": "the secret of this fleet", "CACHEKIT_TRACES": 1}
    builder = null_machine(
        devices="90",
        **shared,
        CACHEKIT_URL=user("writer"),
        CACHEKIT_TTL="never",
        CACHEKIT_STRICT=1,
        OMP_NUM_THREADS=1,
    )
    assert builder.play("replica", BATCHES[0]).report["traced"]

    # Each machine has a user name and folders of its own.
    for rank, batch in enumerate(BATCHES):
        run = null_machine(
            devices="90,90,90,90",
            **shared,
            CACHEKIT_URL=user("reader"),
            CACHEKIT_MODE="read-only",
            CACHEKIT_REQUIRE_WARM=1,
            CACHEKIT_REPORT=user("reporter"),
            CACHEKIT_LABELS=f"role=fleet,gpu={rank}",
            OMP_NUM_THREADS=2,
            LOCAL_RANK=rank,
        ).play("replica", batch)
        assert run.compiler_runs == run.warnings == [] and run.report["traced"] == 0
        assert (run.report["shape"], run.report["contexts"]) == ([batch, 8], [rank])

    runs = cli("runs", "--json", "--label", "role=fleet").json
    assert [(run["misses"], run["hits"] > 0) for run in runs] == [(0, True)] * 4
    assert cli("report", page := tmp_path / "fleet.html").code == 0
    assert all(f"gpu={rank}" in Page(page).text for rank in range(4))
    assert server.client().acl_log() == []
