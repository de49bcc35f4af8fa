"""Measures each way to start each job, in turns, and prints the results."""

import argparse
import sys
from pathlib import Path
from typing import Any

from scripts import redis_server
from scripts.bench import import_cost, results, tables
from scripts.bench.bench_jobs import JOBS, QUICK_ROWS
from scripts.bench.rows import ROWS, measure_in_turns
from scripts.bench.starts import has_a_card
from scripts.machines import PROJECT


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.bench", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="GPT-2 and its main rows")
    parser.add_argument("--cases", nargs="+", choices=JOBS, metavar="CASE", help=", ".join(JOBS))
    parser.add_argument("--repeats", type=int, default=3, help="of the warm rows")
    parser.add_argument("--cold-repeats", type=int, default=1)
    parser.add_argument("--vllm-python", default=sys.executable, help="a Python that has vLLM")
    parser.add_argument("--results", type=Path, help="a JSON file; cases in it are not run again")
    parser.add_argument("--publish", action="store_true", help="write docs/performance.md")
    options = parser.parse_args()
    if min(options.repeats, options.cold_repeats) < 1:
        parser.error("--repeats and --cold-repeats must be at least 1")
    if not redis_server.is_installed():
        parser.error("redis-server is not on PATH")
    if options.quick and options.publish:
        parser.error("--publish needs more rows than --quick has")
    return options


def run_case(name: str, options: argparse.Namespace) -> dict[str, Any]:
    job = JOBS[name]
    names = QUICK_ROWS if options.quick else job.rows
    repeats = {row: 1 if ROWS[row].once else options.repeats for row in names}
    repeats |= dict.fromkeys(
        ("cold", "cachekit, cold"), max(options.cold_repeats, job.cold_repeats)
    )
    python = options.vllm_python if name == "vllm" else sys.executable
    return measure_in_turns(job, Path(python), {row: repeats[row] for row in names})


def main() -> None:
    options = parse()
    found = results.load(options.results)
    every = [name for name, job in JOBS.items() if has_a_card() or not job.needs_a_card]
    for name in options.cases or (every[:1] if options.quick else every):
        if name not in found["cases"]:
            found["cases"][name] = run_case(name, options)
            results.keep(found, options.results)
    if not (options.quick or options.cases) and "import" not in found:
        found["import"] = import_cost.measure(5 * options.repeats)
        results.keep(found, options.results)

    print(tables.render(found))
    if options.publish:
        from scripts.bench import chart

        tables.publish("bench", tables.summary(found), PROJECT / "docs" / "performance.md")
        tables.publish("bench edits", tables.edits(found), PROJECT / "docs" / "performance.md")
        chart.draw(found, PROJECT / "docs" / "first-step.svg")


if __name__ == "__main__":
    main()
