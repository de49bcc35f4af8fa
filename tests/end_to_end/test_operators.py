"""An operator's questions: why was it slow, and what does it save."""

import shutil

from cachekit.admin import listing
from cachekit.admin.target import Target
from scripts.redis_server import wait_until
from tests.cli.conftest import cli  # noqa: F401 - a fixture
from tests.helpers import SERVED


def test_runs_shows_the_slow_machine_and_why(machine, tmp_path, cli):  # noqa: F811
    def cachekit(*arguments):
        return cli(*arguments, "--url", tmp_path / "store")

    for release, threads in [("one", "111"), ("two", "121")]:
        for count in threads:
            machine(CACHEKIT_LABELS=f"release={release}", OMP_NUM_THREADS=count).play("served", 3)
    listed = cachekit("runs", "--label", "release=two", "--json").json
    assert [bool(run["misses"]) for run in listed] == [False, True, False]
    assert [bool(run["seconds"]["compiling"]) for run in listed] == [False, True, False]
    shown = cachekit("runs", listed[1]["id"][:8]).out
    assert "threads: 1 -> 2" in shown and f"{SERVED} (aot)" in shown
    assert "threads: 1 -> 2" in cachekit("explain", "--label", "release=two").out
    assert "first compile" in cachekit("explain", "--label", "release=one").out


def test_one_programs_model_is_not_compared_with_anothers(machine, tmp_path, cli):  # noqa: F811
    machine(CACHEKIT_TRACES=1).play("served", 3)
    other = machine(CACHEKIT_TRACES=1, CACHEKIT_EXPLAIN=1)
    (other.root / "work" / "served.py").rename(other.root / "work" / "vision.py")
    said = [line for line in other.play("vision", 3, "another model").warnings if SERVED in line]
    assert len(said) == 2 and all("first compile" in line for line in said)
    names = {row["name"] for row in cli("ls", "--json", "--url", tmp_path / "store").json}
    assert "Sequential.forward" in names and not any("inner" in name for name in names)


def test_a_server_and_its_forked_workers_each_leave_a_record(machine, tmp_path, cli):  # noqa: F811
    server = machine(CACHEKIT_URL="").start(["never_exits.py", str(tmp_path / "store")])
    try:
        wait_until(lambda: len(cli("runs", "--json", "--url", tmp_path / "store").json) == 3, 60)
        assert server.poll() is None
    finally:
        server.kill()
        server.wait()


def test_a_kernel_that_another_rank_built_on_this_disk_keeps_its_time(machine, tmp_path):
    disk, seconds = machine(), []
    for rank in "01":
        # Without the local copies, the second rank finds only the first one's binary.
        store, ours = tmp_path / rank, disk.root / "inductor" / "cachekit"
        disk.play("served", 3, CACHEKIT_URL=str(store))
        ours.rename(ours.with_name(f"cachekit of {rank}"))
        (row,) = listing.rows(Target.open(str(store)), listing.Selection(kinds=["cpp"]))
        seconds.append(row.compile_seconds)
    assert seconds[0] == seconds[1] > 0


def test_an_entry_has_the_time_of_a_graph_that_another_rank_left_on_this_disk(machine, tmp_path):
    disk, seconds = machine(), {}
    for kind in ("fx", "aot"):
        disk.play("served", 3, CACHEKIT_URL=str(tmp_path / kind))
        for folder in ("cachekit", "aotautograd"):
            shutil.rmtree(disk.root / "inductor" / folder)
        (row,) = listing.rows(Target.open(str(tmp_path / kind)), listing.Selection(kinds=[kind]))
        seconds[kind] = row.compile_seconds
    assert seconds["aot"] >= 0.99 * seconds["fx"] > 0
