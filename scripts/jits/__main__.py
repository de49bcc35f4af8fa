"""Measures the CPU time of each JIT's first kernel: cold, from cachekit, and from ccache.

Each start is a new process on an empty machine, with its packages and its toolkit in other places.
"""

import argparse
import itertools
import os
import shutil
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from scripts.bench.tables import publish, table
from scripts.jits import jit_machines
from scripts.machines import PROJECT, Machine, Run
from scripts.redis_server import RedisServer

_NAMES = {
    "extension": "`load_inline`, with torch's headers",
    "bare_extension": "`load_inline`, without them",
    "cpu_adam": "DeepSpeed's `cpu_adam`",
    "flashinfer": "FlashInfer's `packbits`",
    "tvm_ffi": "tvm-ffi",
    "sglang": "SGLang's `add_constant`",
    "deep_gemm": "DeepGEMM",
    "vllm_deep_gemm": "DeepGEMM, in vLLM",
    "tilelang": "TileLang",
    "helion_search": "Helion's `quick` search",
    "helion": "Helion, among 6 `configs`",
}
# The other JITs have no place for a launcher in front of nvcc, or use flags that ccache refuses.
_WITH_CCACHE = ("extension", "bare_extension", "cpu_adam", "flashinfer")
_COLUMNS = ["job", "cold", "cachekit", "cachekit / cold", "ccache", "first machine / cold"]


def _row(job: str, root: Path, url: str, repeats: int) -> list[str]:
    numbers = itertools.count()

    def start(settings: Callable[[Machine], dict[str, str]]) -> Run:
        machine = jit_machines.equip(Machine(root / f"machine{next(numbers):02}"))
        jit_machines.install_elsewhere(machine, job)
        run = machine.run(["jit_job.py", job], check=True, **settings(machine))
        shutil.rmtree(machine.root)
        return run

    def stock(_: Machine) -> dict[str, str]:
        return {"TORCH_NO_COMPILER_WRAPPER": "1"}

    def cachekit(machine: Machine) -> dict[str, str]:
        return {**stock(machine), "CACHEKIT_URL": url, "CACHEKIT_NAMESPACE": job}

    def ccache(machine: Machine) -> dict[str, str]:
        return {
            **{f"FLASHINFER_{compiler}_LAUNCHER": "ccache" for compiler in ("CXX", "NVCC")},
            "CCACHE_REMOTE_STORAGE": url,
            "CCACHE_BASEDIR": str(machine.root),
            "CCACHE_NOHASHDIR": "1",
            # The copies of the headers are new, and each machine's counting scripts differ.
            "CCACHE_SLOPPINESS": "include_file_ctime,include_file_mtime",
            "PATH": machine.env["PATH"].partition(os.pathsep)[2],
        }

    rivals = [cachekit, *([ccache] if job in _WITH_CCACHE and shutil.which("ccache") else [])]
    cold = start(stock).report["cpu_seconds"]
    writers = [start(rival).report["cpu_seconds"] for rival in rivals]
    turns = [[start(rival) for rival in rivals] for _ in range(repeats)]
    if any(jit_machines.builds(ours) or ours.report["cachekit"]["misses"] for ours, *_ in turns):
        raise RuntimeError(f"a reader of {job} has missed")
    ours, *theirs = (
        statistics.median(run.report["cpu_seconds"] for run in runs)
        for runs in zip(*turns, strict=True)
    )
    beside = f"{theirs[0]:.2f} s" if theirs else ""
    ratios = (f"{ours / cold:.3f}", beside, f"{writers[0] / cold:.2f}")
    return [_NAMES[job], f"{cold:.1f} s", f"{ours:.2f} s", *ratios]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=_NAMES, default=list(_NAMES))
    parser.add_argument("--repeats", type=int, default=5, help="of each start that hits")
    parser.add_argument("--publish", action="store_true", help="write the table into the manual")
    options = parser.parse_args()
    if jit_machines.toolkit() is None:
        parser.error("there is no nvcc; set CUDA_HOME")
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder, "redis")) as server:
        rows = []
        for job in options.jobs:
            rows.append(_row(job, Path(folder), server.url, options.repeats))
            print(*rows[-1], sep="; ", file=sys.stderr)
    print(text := table(_COLUMNS, rows))
    if options.publish:
        publish("bench-jits", text + "\n", PROJECT / "docs" / "jits.md")


main()
