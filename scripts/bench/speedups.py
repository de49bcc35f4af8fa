"""Measures what each speed-up gains alone, in the row where it has the most to gain."""

import argparse
import contextlib
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from scripts.bench import results, tables
from scripts.bench.bench_jobs import JOBS
from scripts.bench.rows import ROWS, Sample, measure
from scripts.bench.starts import Starts
from scripts.machines import PROJECT


class Patch(NamedTuple):
    """What one layer does to one module."""

    layer: str
    module: str
    title: str
    case: str
    row: str
    figure: str = tables.FIRST


_EMPTY, _TRACES, _EDITED = "cachekit, empty", "traces, empty", "cachekit, edited"
_COMPILE, _FRAMES = "torch._dynamo.eval_frame", "torch._dynamo.convert_frame"
_CODECACHE, _WORKERS = "torch._inductor.codecache", "torch._inductor.async_compile"
PATCHES = (
    Patch("deferred_imports", _COMPILE, "", "gpt2", _TRACES),
    Patch("programs", _COMPILE, "", "gpt2", _TRACES),
    Patch("hashing", _COMPILE, "Triton on a thread", "gpt2-gpu", _TRACES),
    Patch("hashing", _CODECACHE, "torch's source", "gpt2", _TRACES),
    Patch("gc_tuning", _FRAMES, "", "gpt2", _TRACES),
    Patch("cpp_header", _CODECACHE, "", "gpt2", _EDITED),
    Patch("graph_breaks", "torch._dynamo.resume_execution", "", "breaks", _TRACES),
    Patch("frame_stack", _FRAMES, "", "gpt2-gpu", _EMPTY),
    Patch("idle_workers", _WORKERS, "", "gpt2-gpu", _EMPTY, tables.WHOLE),
)


def _sample(starts: Starts, row: str, patch: Patch | None) -> Sample:
    flags = ["--edited"] if row == _EDITED else []
    env = {"PATCH": f"{patch.layer} {patch.module}" if patch else ""}
    env |= {"CACHEKIT_MODE": "read-only"} if flags else {}  # It must stay unknown to the store.
    checked = ROWS[row]._replace(
        start=lambda s: s.empty(*flags, traces=row == _TRACES, program="without_patch.py", **env)
    )
    return measure(starts, checked)


def _measure_case(case: str, repeats: int) -> dict[str, float]:
    """How many times as long a start takes without each patch."""
    ratios = {}
    with contextlib.ExitStack() as stack:
        starts = Starts(stack, JOBS[case])
        starts.cold()
        for row in dict.fromkeys(patch.row for patch in PATCHES if patch.case == case):
            patches = [patch for patch in PATCHES if (patch.case, patch.row) == (case, row)]
            _sample(starts, row, None)  # This makes the program known.
            turns = [[_sample(starts, row, p) for p in (None, *patches)] for _ in range(repeats)]
            for place, patch in enumerate(patches, 1):
                usual, without = (
                    statistics.median(turn[i][patch.figure] for turn in turns) for i in (0, place)
                )
                ratios[f"{patch.layer} {patch.module}"] = without / usual
                print(f"{patch.layer} {patch.title}: {without / usual:.3f}", file=sys.stderr)
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--results", type=Path, help="a JSON file; cases in it are not run again")
    parser.add_argument("--publish", action="store_true", help="write docs/performance.md")
    options = parser.parse_args()
    found, lines = results.load(options.results), []
    for patch in PATCHES:
        if patch.case not in found["cases"]:
            found["cases"][patch.case] = _measure_case(patch.case, options.repeats)
            results.keep(found, options.results)
        gain = 1 - 1 / found["cases"][patch.case][f"{patch.layer} {patch.module}"]
        name = ": ".join(filter(None, (f"`{patch.layer}`", patch.title)))
        timed = "whole process" if patch.figure == tables.WHOLE else "first step"
        lines.append([name, JOBS[patch.case].title, patch.row, timed, f"{gain:.0%}"])
    print(table := tables.table(["speed-up", "job", "row", "timed", "gain"], lines))
    if options.publish:
        tables.publish("bench-speedups", table + "\n", PROJECT / "docs" / "performance.md")


if __name__ == "__main__":
    main()
