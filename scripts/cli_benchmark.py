"""Time and peak memory of the command line, as a Redis store grows to 100,000 entries."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cachekit import plugin_manager
from cachekit.format import entry, hints
from cachekit.format.header import make_header
from cachekit.format.key import Key, digest
from scripts.redis_server import RedisServer

COMMANDS = (
    ("ls",),
    ("ls", "--json"),
    ("stats",),
    ("evict", "--to-size", "1", "--yes"),
)
MOST_MEGABYTES = 200


def fill(server: RedisServer, count: int) -> None:
    facts = plugin_manager.installed().fingerprint("host", None)  # Most of a real header's size.
    pipeline = server.client().pipeline(transaction=False)
    for number in range(count):
        key = Key("default", "cpp", digest(str(number)))
        header = make_header(str(key), "cpp", f"kernel_{number}", facts=facts, compile_seconds=1)
        pipeline.set(str(key), entry.encode(header, {"kernel.so": os.urandom(4000)}, None, 10**6))
        members = hints.use_members({"model": f"model-{number % 50}"})
        pipeline.zadd(key.hint("use"), dict.fromkeys(members, time.time()))
        if len(pipeline) > 2000:
            pipeline.execute()
    pipeline.execute()


def measure(url: str, arguments: tuple[str, ...]) -> tuple[float, float]:
    """Seconds, and megabytes at the peak."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "cachekit", *arguments, "--url", url]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1000


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[20, 10_000, 100_000])
    names = " | ".join(f"`{' '.join(command[:2])}`" for command in COMMANDS)
    sizes, peak = parser.parse_args().sizes, 0.0
    print(f"| entries | {names} |\n|---|{'---|' * len(COMMANDS)}")
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
            fill(server, size)
            cells = []
            for command in COMMANDS:
                repeats = 5 if size < 1000 and command[0] != "evict" else 1
                runs = [measure(server.url, command) for _ in range(repeats)]
                seconds, megabytes = map(statistics.median, zip(*runs, strict=True))
                cells.append(f"{seconds:.2f} s, {megabytes:.0f} MB")
                peak = max(peak, megabytes)
        print(f"| {size:,} | {' | '.join(cells)} |", flush=True)
    return int(peak > MOST_MEGABYTES)


if __name__ == "__main__":
    sys.exit(main())
