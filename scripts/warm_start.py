"""The main job on real models: an empty machine with cachekit against stock torch's warm disk.

Prints a Markdown table, and fails if machine B compiles, misses, differs from eager or is slow.
"""

import argparse
import contextlib
import itertools
import statistics
import sys
import tempfile
from pathlib import Path

from scripts import redis_server
from scripts.machines import PROJECT, Machine, Run

SLOWEST_RATIO = 1.15
HEADER = """\
| model | step | A: cold | stock, warm disk | B: empty machine | B / stock | compiler runs, A; B |
|---|---|---|---|---|---|---|"""


def run_step(machine: Machine, arguments: list[str]) -> Run:
    return machine.run([machine.copy_in(PROJECT / "scripts" / "workload.py"), *arguments])


def problems_of(run: Run) -> list[str]:
    counters = run.report["torch"]
    checks = {
        "B ran a compiler": run.compiler_runs,
        "B differs from eager": not run.report["agrees_with_eager"],
        "B missed a graph": counters.get("autograd_cache_miss")
        or counters.get("fxgraph_cache_miss"),
        "B hit no graph": not (
            counters.get("autograd_cache_hit") and counters.get("fxgraph_cache_hit")
        ),
    }
    return [problem for problem, failed in checks.items() if failed]


def measure(root: Path, url: str, arguments: list[str], repeats: int) -> tuple[str, list[str]]:
    cold = run_step(Machine(root / "a", {"CACHEKIT_URL": url}), arguments)
    stock_machine = Machine(root / "stock")
    run_step(stock_machine, arguments)
    stock_runs, empty_runs = [], []
    for repeat in range(repeats):  # In turns, so that a busy moment slows both.
        stock_runs.append(run_step(stock_machine, arguments))
        empty_runs.append(run_step(Machine(root / f"b{repeat}", {"CACHEKIT_URL": url}), arguments))

    cold_seconds, stock, empty = (
        statistics.median(run.report["first_step_seconds"] for run in runs)
        for runs in ([cold], stock_runs, empty_runs)
    )
    problems = [problem for run in empty_runs for problem in problems_of(run)]
    if empty / stock > SLOWEST_RATIO:
        problems.append(f"B took over {SLOWEST_RATIO} times as long as stock torch")
    compiler_runs = max(len(run.compiler_runs) for run in empty_runs)
    row = (
        f"| {arguments[0]} | {arguments[1]} | {cold_seconds:.1f} s | {stock:.2f} s | {empty:.2f} s "
        f"| {empty / stock:.2f} | {len(cold.compiler_runs)}; {compiler_runs} |"
    )
    return row, problems


def main() -> int:
    models, steps = ("gpt2", "llama", "resnet"), ("inference", "training")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    failed = False
    print(HEADER, flush=True)
    for model, step in itertools.product(options.models, options.steps):
        with contextlib.ExitStack() as stack:
            root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cachekit-")))
            url = str(root / "store")
            if redis_server.is_installed():
                url = stack.enter_context(redis_server.RedisServer(root / "redis")).url
            arguments = [model, step, "--device", options.device]
            row, problems = measure(root, url, arguments, options.repeats)
        print(row, flush=True)
        for problem in sorted(set(problems)):
            failed = True
            print(f"{model} {step}: {problem}", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
