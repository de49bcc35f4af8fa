"""Measures each way to start each model, in turns, and prints the results."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import itertools
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts import redis_server
from scripts.bench import import_cost, tables
from scripts.bench.rows import ROWS, Sample, Starts, measure
from scripts.machines import PROJECT

CASES = (
    *(
        f"{model} {step}"
        for model in ("gpt2", "llama", "resnet")
        for step in ("inference", "training")
    ),
    *("breaks inference", "distilgpt2 inference", "gpt2-deep inference"),
)
_QUICK_ROWS = ("cold", "cachekit, cold", "stock warm disk", "cachekit, empty")
_DEEP_ROWS = (
    *("cold", "cachekit, cold", "traces, cold", "stock warm disk", "cachekit, empty"),
    *("traces, empty", "sampled", "traces, sampled"),
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="GPT-2 and four rows")
    parser.add_argument("--cases", nargs="*", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rows", nargs="*", choices=ROWS, metavar="ROW", help="; ".join(ROWS))
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: both, given a GPU")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--slow-repeats", type=int, default=3, help="of the rows that compile")
    parser.add_argument("--cold-repeats", type=int, help="of cold, with and without cachekit")
    parser.add_argument("--results", type=Path, help="a JSON file; cases in it are not run again")
    parser.add_argument("--publish", action="store_true", help="write docs/performance.md")
    options = parser.parse_args()
    if options.quick:
        options.repeats, options.slow_repeats = 3, 1
    if options.cold_repeats is None:
        options.cold_repeats = options.slow_repeats
    if not all(1 <= n <= options.repeats for n in (options.slow_repeats, options.cold_repeats)):
        parser.error("--slow-repeats and --cold-repeats must be from 1 to --repeats")
    if not redis_server.is_installed():
        parser.error("redis-server is not on PATH")
    if options.cases is None:
        options.cases = CASES[:1] if options.quick else CASES
    return options


def variants(device: str | None) -> list[list[str]]:
    """Further arguments of the workload."""
    asks = [sys.executable, "-B", "-c", "import torch; exit(not torch.cuda.is_available())"]
    on_gpu = device == "cuda" or (not device and not subprocess.run(asks, check=False).returncode)
    # CUDA graphs are left out, since they cache nothing more.
    gpu = (
        [["--device=cuda"], ["--device=cuda", "--mode=max-autotune-no-cudagraphs"]]
        if on_gpu
        else []
    )
    return gpu if device == "cuda" else [[], *gpu]


def torch_has_bytecode() -> bool:
    origin = str(getattr(importlib.util.find_spec("torch"), "origin", ""))
    return os.path.exists(importlib.util.cache_from_source(origin))


def bytecode_settings(folder: str) -> dict[str, dict[str, str]]:
    """Without `.pyc` files, imports dwarf all else. Such a torch is measured both ways."""
    if torch_has_bytecode():
        return {"": {}}
    return {"": {"PYTHONDONTWRITEBYTECODE": "1"}, "with=.pyc": {"PYTHONPYCACHEPREFIX": folder}}


def describe_machine() -> str:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].split("\n")[0].strip("\t: ")
    return (
        f"{os.cpu_count()} cores ({cpu or platform.machine()}), "
        f"Python {platform.python_version()}, torch {importlib.metadata.version('torch')} "
        f"{'with' if torch_has_bytecode() else 'without'} `.pyc` files"
    )


def repeats_of(name: str, options: argparse.Namespace) -> int:
    row = ROWS[name]
    if name in ("cold", "cachekit, cold"):  # The difference between these two is the smallest.
        return int(options.cold_repeats)
    return 1 if row.once else int(options.slow_repeats if row.compiles else options.repeats)


def run_case(
    arguments: list[str], env: dict[str, str], options: argparse.Namespace
) -> dict[str, Any]:
    is_deep = "gpt2-deep" in arguments
    names = options.rows or (_QUICK_ROWS if options.quick else _DEEP_ROWS if is_deep else ROWS)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        starts = Starts(stack, arguments, env)
        if "PYTHONPYCACHEPREFIX" in env:
            starts.stock_cold()  # Writes the `.pyc` files.
        for turn in range(options.repeats):  # In turns, so that a busy moment slows every row.
            for name in names:
                if turn < repeats_of(name, options):
                    samples[name].append(measure(starts, name))
                    seconds = samples[name][-1]["first_step_seconds"]
                    print(f"{' '.join(arguments)}: {name}: {seconds:.2f} s", file=sys.stderr)
        return {"samples": samples, "bytes": starts.stored_bytes()}


def main() -> int:
    options = parse()
    results: dict[str, Any] = {"machine": describe_machine(), "cases": {}}
    if options.results and options.results.exists():
        results = json.loads(options.results.read_text())

    def keep() -> None:
        if options.results:
            options.results.write_text(json.dumps(results))

    # Each machine has a home of its own, and the download is not what is measured.
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    with tempfile.TemporaryDirectory(prefix="cachekit-") as folder:
        ways = bytecode_settings(folder)
        for more, way, case in itertools.product(variants(options.device), ways, options.cases):
            arguments = [*case.split(), *more]
            if (name := " ".join([*arguments, way]).strip()) not in results["cases"]:
                results["cases"][name] = run_case(arguments, ways[way], options)
                keep()
    if not (options.quick or options.rows) and "import" not in results:
        results["import"] = import_cost.measure(5 * options.repeats)
        keep()

    print(tables.render(results))
    if options.publish:
        from scripts.bench import chart

        tables.publish(tables.summary(results), PROJECT / "docs" / "performance.md")
        chart.draw(results, PROJECT / "docs" / "first-step.svg")
    return 0


if __name__ == "__main__":
    sys.exit(main())
