"""DDP, FSDP2 and tensor parallelism on two ranks. The job compares each loss with eager's."""

from scripts.machines import PROJECT
from scripts.redis_server import free_port
from tests.helpers import TORCH

KINDS = ["tp", "fsdp", "ddp", "ddp-split"]
if TORCH == (2, 11):
    KINDS.remove("tp")  # It makes no AOTAutograd key for a graph with `DTensor.from_local`.


def test_ranks_are_served_and_none_hangs_when_none_all_or_some_of_them_hit(machine, tmp_path):
    def run(**env):
        ranks = machine(CACHEKIT_TRACES=1, GLOO_SOCKET_IFNAME="lo", **env)
        job = ranks.copy_in(PROJECT / "scripts/stacks/sharded_job.py")
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        return ranks.finish(ranks.start([*torchrun, *address, job, *KINDS]), timeout=600)

    def traced(run):
        return {
            kind: [bool(r["traced"]) for r in each] for kind, each in run.report["ranks"].items()
        }

    run()
    reader = run()
    assert traced(reader) == {kind: [False, False] for kind in KINDS}
    assert reader.compiler_runs == reader.warnings == []
    assert [each[0]["compiled"] for each in reader.report["ranks"].values()] == [0] * len(KINDS)
    assert reader.report["ranks"]["ddp-split"][0]["graphs"] > 2

    # Rank 1 has an empty store. Other buckets split DDP's graphs elsewhere, so those must miss.
    mixed = run(URL_OF_RANK_1=tmp_path / "empty", BUCKET_MB=2)
    assert traced(mixed) == {kind: [kind.startswith("ddp"), True] for kind in KINDS}
