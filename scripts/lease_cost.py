"""What sharing the work costs a lone job, and saves four ranks: Llama training, on a null GPU.

Each run starts on an empty store that is 20 ms away. The two runs of a ratio go side by side, each
with one compile thread, so that a change in the machine's load meets both.
"""

import argparse
import contextlib
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.bench.starts import ROUND_TRIP_SECONDS
from scripts.delayed_link import DelayedLink
from scripts.machines import Machine, Run
from scripts.nullgpu import build
from scripts.redis_server import RedisServer

_WORKLOAD = ["workload.py", "llama", "training", "--small"]


def start_together(ranks: int, **settings: str) -> list[Run]:
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cachekit-")))
        server = stack.enter_context(RedisServer(root / "redis"))
        link = stack.enter_context(DelayedLink(server.port, ROUND_TRIP_SECONDS))
        env = {**build.environment("90,90,90,90"), "CACHEKIT_URL": link.url, **settings}
        env["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
        machines = [Machine(root / str(rank), env) for rank in range(ranks)]
        started = [
            machine.start([*_WORKLOAD, "--device", f"cuda:{rank}"])
            for rank, machine in enumerate(machines)
        ]
        return [machine.finish(process) for machine, process in zip(machines, started, strict=True)]


def work(runs: list[Run]) -> str:
    builds = sum(command.startswith("ptxas") for run in runs for command in run.compiler_runs)
    return f"{sum(run.count('fx', 'misses') for run in runs)} graphs lowered, {builds} ptxas builds"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    pairs = []
    with ThreadPoolExecutor(2) as pool:
        for _ in range(parser.parse_args().repeats):
            jobs = [pool.submit(start_together, 1, CACHEKIT_WAIT=wait) for wait in ("8m", "0")]
            pairs.append([job.result()[0] for job in jobs])
    clocks: dict[str, Callable[[Run], float]] = {
        "first step": lambda run: run.report["first_step_seconds"],
        "whole process": lambda run: run.seconds,
    }
    for name, clock in clocks.items():
        ratios = [clock(leased) / clock(plain) for leased, plain in pairs]
        print(
            f"lone job with leases / without, {name}: {statistics.median(ratios):.3f} "
            f"({min(ratios):.3f} to {max(ratios):.3f}, of {clock(pairs[0][1]):.1f} s)"
        )
    print(f"one rank: {work([pairs[0][0]])}")
    print(f"four ranks: {work(start_together(4))}")
    print(f"four ranks without leases: {work(start_together(4, CACHEKIT_WAIT='0'))}")


if __name__ == "__main__":
    main()
