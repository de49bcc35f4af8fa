"""Hundreds of clients fetch one model's entries at once, from one server and from a cluster.

There is no torch in it. The entries have the number and the sizes of the demo's GPT-2.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from typing import Any

from cachekit import plugin_manager
from cachekit.config import settings
from cachekit.engine.facade import CacheFacade
from cachekit.format.key import Key
from cachekit.storage.local import LocalCopies
from cachekit.storage.revocation import Marks
from scripts import redis_server
from scripts.redis_server import RedisServer

MODEL = [("aot", 25_000), ("fx", 75_000), *[("cpp", 17_000)] * 11]
_REPORT_EVERY = 50
HEADER = """\
| store | entries stored | p50 | p99 | commands | server CPU | bytes sent | errors |
|---|---|---|---|---|---|---|---|"""


class _NoDisk(LocalCopies):
    """The clients of one process must not serve each other."""

    def __init__(self) -> None:
        pass

    def get(self, keys: Sequence[Key]) -> list[bytes | None]:
        return [None] * len(keys)

    def variants(self, key: Key) -> list[str]:
        return []

    def peek(self, keys: Sequence[Key], length: int) -> list[bytes | None]:
        return self.get(keys)

    def put(self, key: Key, blob: bytes, *, built_here: bool) -> None:
        pass

    def remember(self, found: Marks) -> Marks:
        return found


class Client(CacheFacade):
    """One machine's cache, without a disk."""

    def __init__(self, url: str) -> None:
        # The timeout is for the machine that runs this, whose threads queue for its few cores.
        super().__init__(
            settings.load({}, {"url": url, "timeout": 120}), plugin_manager.installed()
        )
        self.session.tiers.local = _NoDisk  # type: ignore[method-assign]

    def keys(self, model: int) -> list[Key]:
        return [
            self.make_key(kind, kind, [f"{model} {n}"], {}) for n, (kind, _) in enumerate(MODEL)
        ]

    def start(self) -> None:
        """The lookups of a warm start, nested as torch nests them."""
        self.session.prefetcher.start_program("load")
        aot, fx, *kernels = self.keys(0)
        aot = replace(aot, family="0" * 16)  # A hit then renews the lists that `explain` reads.
        with self.lookup("aot") as outer:
            outer.find_variant(aot, lambda _: True)
            with self.lookup("fx") as inner:
                inner.find_variant(fx, lambda _: True)
                for kernel in kernels:
                    self.load(kernel, dict)


def _report(stage: str) -> None:
    print(f"{time.strftime('%H:%M:%S')} {stage}", file=sys.stderr, flush=True)


def fill(url: str, models: range) -> None:
    _report(f"storing {len(models)} models")
    client = Client(url)
    for model in models:
        for key, (kind, size) in zip(client.keys(model), MODEL, strict=True):
            content = {"file": random.randbytes(size)}
            client.save(key if kind == "cpp" else key.for_guards(""), content.copy, 1.0)
        client.flush()
    client.close()


def run_clients(url: str, count: int, all_processes: Any) -> list[tuple[float, int]]:
    """Each client's seconds and errors."""
    together = threading.Barrier(count, action=all_processes.wait)

    def one(client: Client) -> tuple[float, int]:
        client.session.tiers.remote.open()
        together.wait()
        started = time.perf_counter()
        client.start()
        seconds = time.perf_counter() - started
        client.close()
        counted = client.session.reporter.counters.snapshot()
        return seconds, counted["faults"] + len(MODEL) - counted["hits"]

    results = []
    with ThreadPoolExecutor(count) as pool:
        for job in as_completed([pool.submit(one, Client(url)) for _ in range(count)]):
            results.append(job.result())
            if len(results) % _REPORT_EVERY == 0 or len(results) == count:
                _report(f"process {os.getpid()}: {len(results)} of {count} clients are done")
    return results


def server_totals(servers: Sequence[RedisServer]) -> list[float]:
    infos = [server.client().info() for server in servers]
    return [
        sum(info["total_commands_processed"] for info in infos),
        sum(info["used_cpu_user"] + info["used_cpu_sys"] for info in infos),
        sum(info["total_net_output_bytes"] for info in infos),
    ]


def measure(servers: Sequence[RedisServer], clients: int, processes: int) -> tuple[str, float, int]:
    _report(f"starting {clients} clients in {processes} processes")
    before = server_totals(servers)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        barrier, url = manager.Barrier(processes), servers[0].url
        shares = [len(range(number, clients, processes)) for number in range(processes)]
        jobs = [pool.submit(run_clients, url, share, barrier) for share in shares]
        results = [result for job in jobs for result in job.result()]
    commands, cpu, sent = (
        (after - was) / clients for after, was in zip(server_totals(servers), before, strict=True)
    )
    cuts = statistics.quantiles((seconds for seconds, _ in results), n=100, method="inclusive")
    errors = sum(errors for _, errors in results)
    row = f"{cuts[49]:.2f} s | {cuts[98]:.2f} s | {commands:.0f} | {cpu * 1000:.2f} ms"
    return f"{row} | {sent / 1000:.0f} kB | {errors}", commands, errors


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=500)
    parser.add_argument("--processes", type=int, default=4)
    parser.add_argument("--models", type=int, default=100, help="stored at first; then 10 times")
    options = parser.parse_args()

    failed = False
    print(HEADER, flush=True)
    for name in ("one server", "cluster of 3"):
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            if name == "one server":
                servers = [stack.enter_context(RedisServer(folder))]
            else:
                servers = stack.enter_context(redis_server.cluster(folder))
            costs = []
            for first, last in ((0, options.models), (options.models, 10 * options.models)):
                fill(servers[0].url, range(first, last))
                earlier = Client(servers[0].url)  # Leaves the list of what the program uses.
                earlier.start()
                earlier.close()
                row, commands, errors = measure(servers, options.clients, options.processes)
                print(f"| {name} | {last * len(MODEL):,} | {row} |", flush=True)
                costs.append(commands)
                failed |= bool(errors)
            failed |= costs[1] > 1.1 * costs[0]  # How writes merge into batches varies a little.
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
