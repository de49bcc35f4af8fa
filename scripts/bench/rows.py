"""The ways to start a job. Each run is checked before it counts."""

import contextlib
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from scripts.bench.bench_jobs import Job
from scripts.bench.starts import Starts
from scripts.machines import Run

Sample = dict[str, float]
_COUNTED = ("first_step_seconds", "peak_bytes", "own_seconds", "own_calls_in_later_steps")


class Row(NamedTuple):
    """One way to start a job."""

    start: Callable[[Starts], Run]
    graphs: str = "hit"  # This is "hit", "miss" or "none".
    builds: bool = False
    traces: bool = True
    once: bool = False  # It is slow, or its figure is a count or a share.


def _cold(start: Callable[[Starts], Run]) -> Row:
    return Row(start, "miss", builds=True, once=True)


ROWS = {
    "eager": Row(Starts.eager, "none", builds=True),
    "cold": _cold(Starts.stock_cold),
    "cachekit, cold": _cold(Starts.cold),
    "PyTorch's Redis": Row(Starts.torch_redis, builds=True, once=True),
    "Mega-Cache": Row(Starts.mega_cache, builds=True, once=True),
    "cachekit, edited": _cold(lambda s: s.empty("--edited", CACHEKIT_MODE="read-only")),
    "stock warm disk": Row(Starts.stock_warm),
    "cachekit, empty": Row(Starts.empty),
    "traces, empty": Row(lambda s: s.empty(traces=True), traces=False),
    # It has another command line and another first frame.
    "unknown program": Row(
        lambda s: s.empty("--after-other-code", CACHEKIT_MODE="read-only"), once=True
    ),
    "sampled": Row(lambda s: s.empty(program="own_share.py"), once=True),
    "traces, sampled": Row(
        lambda s: s.empty(traces=True, program="own_share.py"), traces=False, once=True
    ),
}


def measure_in_turns(job: Job, python: Path, repeats: Mapping[str, int]) -> dict[str, Any]:
    """The rows take turns, so that a busy moment slows each of them."""
    samples: dict[str, list[Sample]] = {name: [] for name in repeats}
    with contextlib.ExitStack() as stack:
        # A virtual environment's Python is a link, which must not be followed.
        starts = Starts(stack, job, str(python.absolute()))
        for turn in range(max(repeats.values())):
            for name in (name for name, times in repeats.items() if turn < times):
                print(f"{job.title}: {name}: ", end="", file=sys.stderr, flush=True)
                row = ROWS[name]
                if name in job.untraced_rows:
                    row = row._replace(traces=False)
                samples[name].append(sample := measure(starts, row))
                print(f"{sample['first_step_seconds']:.2f} s", file=sys.stderr)
        return {"samples": samples, "bytes": starts.stored_bytes()}


def measure(starts: Starts, row: Row) -> Sample:
    reads_before = starts.link.reads
    run = row.start(starts)
    if problems := _problems(row, run, starts.launches):
        raise RuntimeError(f"{' and '.join(problems)}:\n{run.stderr}")
    claims = run.report.get("cachekit")
    return {
        **{figure: run.report[figure] for figure in _COUNTED if figure in run.report},
        **({"claimed_seconds": claims["seconds_saved"]} if claims else {}),
        "process_seconds": run.seconds,
        "reads": starts.link.reads - reads_before,
    }


def _problems(row: Row, run: Run, launches: object) -> list[str]:
    report, counts = run.report, run.report.get("torch", {})
    misses = counts.get("autograd_cache_miss", 0) + counts.get("fxgraph_cache_miss", 0)
    is_ours = report.get("cachekit", {}).get("enabled")
    failed: dict[str, Any] = {
        "the result differs from eager": "launches" not in report
        and not report["agrees_with_eager"],
        "the launches are not the writer's": is_ours and report.get("launches") != launches,
        # Stock torch asks its compiler questions even when it has nothing to build.
        "a compiler ran": is_ours and not row.builds and run.compiler_runs,
        "a graph missed": row.graphs == "hit" and misses,
        "nothing hit": row.graphs == "hit" and is_ours and not report["cachekit"]["hits"],
        "no graph missed": row.graphs == "miss" and not misses,
        "Dynamo traced": not row.traces and report["calls_traced"],
        "cachekit warned": [line for line in run.warnings if "waiting for" not in line],
    }
    return [problem for problem, happened in failed.items() if happened]
