"""Compares a start from a bucket with one from Redis, and a small folder with a large one."""

import argparse
import contextlib
import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import botocore.httpsession

from cachekit import Key, digest, plugin_manager
from cachekit.config import settings
from cachekit.engine.facade import CacheFacade
from cachekit_plugins.stores.directory.directory_files import Folder
from scripts import s3_server
from scripts.delayed_link import DelayedLink
from scripts.machines import Machine, Run
from scripts.redis_server import RedisServer

_JOB_ENTRIES = 50


def fill_folder(root: Path, keys: Iterable[str], value: bytes, used: float) -> None:
    """Write values directly, which is much quicker than through the store."""
    folder = Folder(str(root), 0o077)
    for path in map(Path, map(folder.path_of, keys)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(value)
        os.utime(path, (used, used))


def time_a_job(root: Path, disk: Path) -> float:
    """Return the seconds for lookups that miss, their uploads and the exit, with a trim due."""
    (root / ".cachekit-size").write_text("0 0")
    (root / ".cachekit-trim").unlink(missing_ok=True)
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(disk)
    started = time.perf_counter()
    cache = CacheFacade(
        settings.load({}, {"url": root, "strict": True}), plugin_manager.installed()
    )
    for number in range(_JOB_ENTRIES):
        key = cache.make_key("test", "a kernel", [f"{disk} {number}"], {})
        cache.load(key, dict)
        cache.save(key, lambda: {"binary": os.urandom(20_000)}, 1.0)
    cache.close()
    return time.perf_counter() - started


def compare_folders(scratch: Path, sizes: list[int], repeats: int) -> None:
    for size in sizes:
        keys = (str(Key("default", "test", digest(str(number)))) for number in range(size))
        fill_folder(scratch / str(size), keys, b"", time.time())
    seconds: dict[int, list[float]] = {size: [] for size in sizes}
    for turn, size in itertools.product(range(repeats), sizes):
        seconds[size].append(time_a_job(scratch / str(size), scratch / f"disk {turn} {size}"))
    smallest = statistics.median(seconds[sizes[0]])
    print(f"| entries in the folder | seconds for {_JOB_ENTRIES} uploads | ratio |\n|---|---|---|")
    for size in sizes:
        median = statistics.median(seconds[size])
        print(f"| {size:,} | {median:.2f} | {median / smallest:.2f} |")


def compare_with_a_bucket(scratch: Path, repeats: int, *, tls: bool) -> None:
    def start(name: str) -> Run:
        machine = Machine(scratch / "machine", stores[name])
        run = machine.run(["workload.py", "gpt2", "inference"])
        shutil.rmtree(machine.root)
        if run.warnings or not run.report["agrees_with_eager"]:
            raise RuntimeError(run.stderr)
        return run

    with contextlib.ExitStack() as stack:
        redis = stack.enter_context(RedisServer(scratch / "redis"))
        near = stack.enter_context(DelayedLink(redis.port, 0.02))
        stores = {"Redis at 20 ms": {"CACHEKIT_URL": near.url}}
        minio = stack.enter_context(s3_server.S3Server(scratch / "minio", tls=tls))
        far = stack.enter_context(DelayedLink(minio.port, 0.05))
        stores["S3 at 50 ms"] = {
            "CACHEKIT_URL": f"s3://{s3_server.BUCKET}",
            **s3_server.environment(far.port),
        }
        if minio.certificate:
            # A real bundle has some 150 authorities, and parsing them is a part of the cost.
            bundle = (
                Path(botocore.httpsession.where()).read_bytes() + minio.certificate.read_bytes()
            )
            (scratch / "bundle.pem").write_bytes(bundle)
            stores["S3 at 50 ms"] |= {
                "AWS_ENDPOINT_URL": f"https://127.0.0.1:{far.port}",
                "AWS_CA_BUNDLE": str(scratch / "bundle.pem"),
            }
        for name in stores:
            start(name)
        cold = dict(far.requests)
        seconds: dict[str, list[float]] = {name: [] for name in stores}
        for _, name in itertools.product(range(repeats), stores):
            far.requests.clear()
            if (run := start(name)).compiler_runs:
                raise RuntimeError(f"a compiler ran with {name}")
            seconds[name].append(run.report["first_step_seconds"])
        if not tls:
            print(f"The cold start made these requests: {cold}")
            print(f"A start with {run.report['cachekit']['hits']} hits: {dict(far.requests)}")
    for name, values in seconds.items():
        print(f"{name}: {statistics.median(values):.2f} s to the first step")
    ratios = [bucket / redis for redis, bucket in zip(*seconds.values(), strict=True)]
    print(f"Ratio: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", choices=("bucket", "folder"))
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--entries", type=int, nargs="+", default=[1000, 500_000])
    parser.add_argument("--count-requests", action="store_true", help="use plain HTTP, and count")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="cachekit-") as scratch:
        if options.store == "bucket":
            compare_with_a_bucket(Path(scratch), options.repeats, tls=not options.count_requests)
        else:
            compare_folders(Path(scratch), options.entries, options.repeats)


if __name__ == "__main__":
    main()
