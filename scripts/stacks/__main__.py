"""Runs real stacks on two empty machines, and prints what the second one still had to do."""

import argparse
import importlib.util
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from scripts.bench.tables import publish
from scripts.machines import PROJECT, Machine, Run
from scripts.nullgpu import build
from scripts.redis_server import free_port

_PAGE = PROJECT / "docs" / "support.md"
_LAYERS = ("vllm", "trace", "aot", "fx", "aoti", "cpp", "triton")  # The highest comes first.
_COLUMNS = ("job", "on", "served from", "calls traced", "graphs compiled", "builds", "why not")


class Job(NamedTuple):
    """One row of the table."""

    title: str
    command: str
    package: str = "torch"
    on: str = "CPU"


JOBS = {
    "vllm": Job("vLLM", "vllm_job.py 2", "vllm", "GPU"),
    "tp": Job("Tensor parallel", "sharded_job.py tp", on="2 ranks"),
    "fsdp": Job("FSDP2", "sharded_job.py fsdp", on="2 ranks"),
    "ddp": Job("DDP, split by its buckets", "sharded_job.py ddp-split", on="2 ranks"),
    "flux": Job("Flux, block by block", "jobs.py flux", "diffusers"),
    "cuda_graphs": Job("CUDA graphs, training", "jobs.py cuda_graphs", on="GPU"),
    "dynamic_shapes": Job("Dynamic shapes, training", "jobs.py dynamic_shapes", on="GPU"),
    "flex": Job("`flex_attention`", "jobs.py flex"),
    "function": Job("A custom `autograd.Function`", "jobs.py function"),
    "torchao": Job("torchao's int8 weights", "jobs.py torchao", "torchao"),
    "optimizer": Job("A compiled AdamW", "jobs.py optimizer"),
    "lightning": Job("Lightning, with `self.log`", "jobs.py lightning", "lightning"),
    "generate": Job("`generate`, with a static cache", "jobs.py generate", "transformers"),
    "lora": Job("LoRA training", "jobs.py lora", "peft"),
    "cond": Job("`torch.cond`", "jobs.py cond"),
    "freezing": Job("Freezing", "jobs.py freezing"),
    "aoti": Job("AOTInductor", "jobs.py aoti"),
}


def _run(job: Job, root: Path, store: Path) -> Run:
    env = {"CACHEKIT_URL": str(store), "CACHEKIT_TRACES": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if job.on == "GPU":
        env |= build.environment() | {"NULLGPU_LOG": str(root / "gpu.log")}
    machine, arguments = Machine(root, env), job.command.split()
    machine.copy_in(Path(__file__).parent / arguments[0])
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    launcher = [*torchrun, f"--master-port={free_port()}"] if job.on == "2 ranks" else []
    return machine.run([*launcher, *arguments])


def _row(job: Job) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        writer, reader = (_run(job, Path(folder, name), Path(folder, "store")) for name in "ab")
    if reader.report.get("launches") != writer.report.get("launches"):
        raise RuntimeError(f"{job.title}: the reader's launches are not the writer's")
    stats = reader.report["cachekit"]
    reasons = [stats.get(f"{counter}_reasons", {}) for counter in ("miss", "bypass", "skip")]
    return [
        job.title,
        "null GPU" if job.on == "GPU" else job.on,
        next((f"`{kind}`" for kind in _LAYERS if reader.count(kind, "hits")), "nothing"),
        reader.report["calls_traced"],
        sum(reader.report["torch"].get(f"fxgraph_cache_{what}", 0) for what in ("miss", "bypass")),
        sum(" -o " in command for command in reader.compiler_runs),
        ", ".join(f"`{reason}`" for reason in sorted(set().union(*reasons))),
    ]


def _line(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"some of {', '.join(JOBS)}")
    parser.add_argument("--publish", action="store_true", help="write the table into the manual")
    options = parser.parse_args()
    if unknown := set(options.jobs) - JOBS.keys():
        parser.error(f"there is no job {min(unknown)}")
    if options.jobs and options.publish:
        parser.error("--publish needs every job")
    chosen = [JOBS[name] for name in options.jobs or JOBS]
    if missing := [job.package for job in chosen if not importlib.util.find_spec(job.package)]:
        parser.error(f"{missing[0]} is not installed; `make stacks` installs all that is needed")
    table = _line(_COLUMNS) + "|---" * len(_COLUMNS) + "|\n"
    sys.stdout.write(table)
    for job in chosen:
        table += (line := _line(_row(job)))
        print(line, end="", flush=True)
    if options.publish:
        publish("stacks", table, _PAGE)


main()
