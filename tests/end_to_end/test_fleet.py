import os
import shutil
import signal
import subprocess

from scripts.redis_server import free_port, wait_until
from tests.helpers import assert_warm


def test_seven_machines_start_together_the_holder_dies_and_the_six_compile_once(
    machine, server, tmp_path
):
    # The timeout is for the test machine, which runs them all on a few cores.
    # The program stalls a build with a patch that reads the file system.
    settings = {"CACHEKIT_TIMEOUT": 60, "CACHEKIT_VOUCH_FOR": "__main__"}
    fleet = [machine(CACHEKIT_URL=server.url, **settings) for _ in range(7)]
    started = {member: member.start(["fleet.py", str(tmp_path)]) for member in fleet}
    try:
        wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == len(fleet), 600)
        (tmp_path / "go").touch()
        wait_until((tmp_path / "holder").is_symlink, 600)
        holder = int(os.readlink(tmp_path / "holder"))
        redis = server.client()
        lapses_within = [redis.pttl(key) / 1000 for key in redis.scan_iter("*:lease:*")]
        os.kill(holder, signal.SIGKILL)
        runs = [member.finish(job) for member, job in started.items() if job.pid != holder]
    finally:
        for job in started.values():
            job.kill()

    assert lapses_within and all(0 < seconds <= 8 for seconds in lapses_within)
    assert len(runs) == 6 and all("waiting for" in run.warnings[0] for run in runs)
    # The forward and the backward, each on one machine; and no other ran a compiler.
    compiled = [run.report["torch"].get("fxgraph_cache_miss", 0) for run in runs]
    assert sum(compiled) == sum(run.count("cpp", "uploads") for run in runs) == 2
    assert [bool(run.compiler_runs) for run in runs] == [bool(count) for count in compiled]
    assert not list(redis.scan_iter("*:lease:*"))


def test_ddp_is_right_whichever_ranks_hit(machine, server, tmp_path):
    shared, down = server.url, f"redis://127.0.0.1:{free_port()}"
    steps = {
        f"{tmp_path}/a,{tmp_path}/b": [0, 0],
        f"{tmp_path}/a,{tmp_path}/a": [2, 2],
        f"{tmp_path}/a,{shared}": [2, 0],
        f"{down},{shared}": [0, 2],
        f"{tmp_path}/c,{tmp_path}/d,sync": [0, 0],
        f"{tmp_path}/c,{down},sync": [2, 0],  # Rank 0 must not skip the collective.
    }
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    ranks = machine(CACHEKIT_URL="", GLOO_SOCKET_IFNAME="lo")
    run = ranks.finish(ranks.start([*torchrun, *address, "ddp.py", *steps]), timeout=600)
    assert run.report["fx_hits"] == list(steps.values())
    assert run.count("aot", "bypass_reasons")["ranks_communicate"] == 2


def test_a_bare_image_runs_what_another_machine_compiled(machine, server, tmp_path, need):
    """No compiler on PATH, no account name, no home to write to, and one temp folder."""
    unshare = [shutil.which("unshare") or "false", "--user", "--map-user=54321"]
    need("user-namespaces", subprocess.run([*unshare, "true"], check=False).returncode == 0)
    machine(CACHEKIT_URL=server.url).play("pointwise")

    bare = machine(CACHEKIT_URL=server.url, HOME="/proc/no-home", PATH=tmp_path / "empty")
    for name in (
        "USER",
        "LOGNAME",
        "LNAME",
        "USERNAME",
        "TORCHINDUCTOR_CACHE_DIR",
        "TRITON_CACHE_DIR",
    ):
        bare.env.pop(name, None)
    python, bare.python = bare.python, unshare[0]
    assert_warm(bare.run([*unshare[1:], python, "pointwise.py"]))
    assert list(bare.root.glob("tmp/*54321/cachekit"))
