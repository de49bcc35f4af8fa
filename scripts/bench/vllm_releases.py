"""Compares an empty machine with vLLM's own warm disk, for each release of vLLM."""

import argparse
import subprocess
from pathlib import Path

from scripts.bench import results, tables
from scripts.bench.bench_jobs import JOBS
from scripts.bench.rows import measure_in_turns
from scripts.machines import PROJECT

_STOCK, _EMPTY = "stock warm disk", "cachekit, empty"


def release_in(python: Path) -> str:
    asks = "import importlib.metadata as it; print(it.version('vllm'))"
    return subprocess.check_output([python, "-c", asks], text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pythons", nargs="+", type=Path, help="one for each release")
    parser.add_argument("--repeats", type=int, default=3, help="of the warm rows")
    parser.add_argument("--results", type=Path, help="a JSON file; cases in it are not run again")
    parser.add_argument("--publish", action="store_true", help="write docs/vllm.md")
    options = parser.parse_args()
    repeats = {"cold": 1, "cachekit, cold": 1, _STOCK: options.repeats, _EMPTY: options.repeats}
    found, lines = results.load(options.results), []
    for python in options.pythons:
        if (release := release_in(python)) not in found["cases"]:
            found["cases"][release] = measure_in_turns(JOBS["vllm"], python, repeats)
            results.keep(found, options.results)
        case = tables.Case("vllm", found["cases"][release])
        seconds = [tables.seconds(case, row, tables.FIRST) for row in (_STOCK, _EMPTY)]
        ratios = [case.ratio(_EMPTY, _STOCK, clock) for clock in (tables.FIRST, tables.WHOLE)]
        lines.append([release, *seconds, *(f"{ratio:.2f}" for ratio in ratios)])
    head = ["vLLM", "its warm disk, s", "cachekit, s", "ratio", "ratio, whole process"]
    print(table := tables.table(head, lines))
    if options.publish:
        tables.publish("bench-vllm", table + "\n", PROJECT / "docs" / "vllm.md")


if __name__ == "__main__":
    main()
