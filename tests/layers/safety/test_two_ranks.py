from scripts.redis_server import free_port

# The right result, and how many ranks compile: with an empty store, and then again.
EXPECTED = {
    "sliced": ([0, 1, 2, 3], 2, 0),
    "bucketed": ([1, 2, 3, 4], 2, 0),
    "talking": ([[9]], 2, 2),
    "plain": ([[9]], 1, 0),
    "checked": ([[9]], 2, 2),
    "tuned together": ([[9]], 2, 2),
    "overlapped": ([[9]], 2, 2),
    "aligned": ([[9]], 2, 2),
    "compiler collectives": ([True, False], 0, 0),
}


def test_a_rank_never_runs_the_others_graph_nor_waits_for_one_that_needs_it(machine, server):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    ranks = machine(CACHEKIT_URL=server.url, CACHEKIT_TIMEOUT=60, GLOO_SOCKET_IFNAME="lo")
    run = ranks.finish(ranks.start([*torchrun, *address, "two_ranks.py"]), timeout=400)
    assert len(run.report["steps"]) >= 8
    for name, rounds in run.report["steps"].items():
        result, *compiles = EXPECTED[name]
        assert [got for each in rounds for got, _ in each] == [result] * 4, name
        assert [sum(misses for _, misses in each) for each in rounds] == compiles, name
