"""Readers and writers against a local server that is killed, frozen, flushed, filled and damaged.

Every artifact's content follows from its name, so a reader knows a wrong result when it sees one.
"""

import argparse
import contextlib
import hashlib
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import redis

from cachekit import plugin_manager
from cachekit.config import settings
from cachekit.engine.facade import CacheFacade
from cachekit.format.entry import Files
from cachekit.storage import breaker, remote
from cachekit.util import messages
from scripts.redis_server import RedisServer

ARTIFACTS = 100


def content(name: str) -> dict[str, bytes]:
    size = random.Random(name).choice((100, 100, 20_000, 600_000))
    return {"name": name.encode(), "data": hashlib.shake_128(name.encode()).digest(size)}


def use_artifact(cache: CacheFacade, number: int, guard: str) -> Files | None:
    """Load it, or else build and save it. With a guard, it is one variant of a graph."""
    key = cache.make_key("soak", str(number), [str(number)], {})
    name = f"{number}{guard}"
    with cache.lookup("soak") as lookup:
        if guard:
            found = lookup.find_variant(key, lambda e: e.files["name"].endswith(guard.encode()))
        else:
            found = lookup.find(key)
    if found is None:
        cache.save(key.for_guards(guard) if guard else key, lambda: content(name), 1.0)
    return found.files if found else None


def client(url: str, disk: Path, seed: int, until: float) -> Counter[str]:
    messages.mute()
    # So that a short run goes through many outages.
    breaker.FIRST_RETRY_SECONDS = remote._WRITE_PAUSE_SECONDS = 0.1
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(disk)
    mode = "read-only" if seed % 4 == 3 else "read-write"
    cache = CacheFacade(settings.load({}, {"url": url, "mode": mode}), plugin_manager.installed())
    rng, tally = random.Random(seed), Counter[str]()
    while time.time() < until:
        shutil.rmtree(disk, ignore_errors=True)  # Each lookup has to go to the server.
        number, guard = rng.randrange(ARTIFACTS), rng.choice(("", "", "<", ">"))
        tally["operations"] += 1
        try:
            files = use_artifact(cache, number, guard)
        except Exception:  # noqa: BLE001 - it would have broken a job
            tally["errors"] += 1
        else:
            tally["wrong results"] += files not in (None, content(f"{number}{guard}"))
    cache.close()
    counted = cache.session.reporter.counters.snapshot()
    tally.update({"hits": counted["hits"], "faults survived": counted["faults"]})
    return tally


def disturbances(server: RedisServer, rng: random.Random) -> dict[str, Callable[[], object]]:
    admin = server.client()

    def kill() -> None:
        server.kill()
        time.sleep(rng.random() / 2)
        server.start()

    def freeze() -> None:
        server.send_signal(signal.SIGSTOP)
        time.sleep(2 * rng.random())
        server.send_signal(signal.SIGCONT)

    def fill() -> None:
        admin.config_set("maxmemory-policy", rng.choice(("noeviction", "allkeys-random")))
        admin.config_set("maxmemory", admin.info("memory")["used_memory"] // 2)
        time.sleep(rng.random())
        admin.config_set("maxmemory", 0)

    def damage() -> None:
        for _ in range(10):
            with contextlib.suppress(redis.RedisError):
                key, other = admin.randomkey(), admin.randomkey()
                if rng.random() < 0.5:
                    admin.copy(other, key, replace=True)
                else:
                    admin.setrange(key, rng.randrange(admin.strlen(key) + 1), rng.randbytes(1))

    return {"kill": kill, "freeze": freeze, "fill": fill, "damage": damage, "flush": admin.flushall}


def soak(seconds: float, clients: int, seed: int) -> Counter[str]:
    rng, tally = random.Random(seed), Counter[str]({"wrong results": 0, "errors": 0})
    with (
        tempfile.TemporaryDirectory() as folder,
        RedisServer(Path(folder)) as server,
        ProcessPoolExecutor(clients, multiprocessing.get_context("spawn")) as pool,
    ):
        until = time.time() + seconds
        jobs = [
            pool.submit(client, server.url, Path(folder) / f"disk{n}", seed + n, until)
            for n in range(clients)
        ]
        actions = disturbances(server, rng)
        while time.time() < until:
            time.sleep(2 * rng.random())
            name = rng.choice(list(actions))
            actions[name]()
            tally[f"disturbances: {name}"] += 1
        for job in jobs:
            tally.update(job.result(timeout=120))
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--clients", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    tally = soak(options.seconds, options.clients, options.seed)
    for name, count in sorted(tally.items()):
        print(f"{name:22}{count:>9}")
    return int(bool(tally["wrong results"] or tally["errors"] or not tally["hits"]))


if __name__ == "__main__":
    sys.exit(main())
