"""Writes each program under one state and reads it under another, and compares with stock torch.

A fourth machine audits each program unchanged. The exit status is 1 if anything is wrong.
"""

import argparse
import functools
import json
import math
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from scripts.machines import PROJECT, Machine

_LAYERS = ("trace", "aot", "fx")
_LONGEST_ROLE_SECONDS = 4 * 3600
_ROLES: dict[str, tuple[bool, dict[str, str]]] = {
    "writer": (False, {}),
    "reader": (True, {"CACHEKIT_MODE": "read-only"}),
    "stock": (True, {"CACHEKIT_DISABLE": "1"}),
    "auditor": (False, {"CACHEKIT_MODE": "read-only", "CACHEKIT_AUDIT": "1"}),
}
_CASE = """
from scripts.differential import programs
torch._inductor.config.fallback_by_default = not {codegen}
main = lambda: programs.outcome({number}, {programs}, {seed}, changed={changed})
"""


def agree(ours: Any, stock: Any) -> bool:
    """A dynamic graph is tiled for the sizes that it saw first, and may round otherwise."""
    if isinstance(ours, list) and isinstance(stock, list):
        return len(ours) == len(stock) and all(map(agree, ours, stock))
    if isinstance(ours, float) and isinstance(stock, float):
        both_nan = math.isnan(ours) and math.isnan(stock)
        return both_nan or math.isclose(ours, stock, rel_tol=1e-4, abs_tol=1e-5)
    return bool(ours == stock)


def run_role(root: Path, role: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    print(f"== {role}", file=sys.stderr, flush=True)
    changed, settings = _ROLES[role]
    cases = [
        (f"program {number}", _CASE.format(number=number, changed=changed, **vars(options)))
        for number in range(options.programs)
    ]
    env = {
        "CACHEKIT_URL": str(root / "store"),
        "CACHEKIT_TIMEOUT": "60",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": str(PROJECT),
        "TORCHINDUCTOR_VEC_ISA_OK": "1",
    }
    machine = Machine(root / role, env | settings)
    (machine.root / "work" / "cases.json").write_text(json.dumps(cases))
    runner = machine.copy_in(PROJECT / "tests/programs/cases.py")
    arguments = [runner, "cases.json", "scripts.differential.programs"]
    run = machine.finish(machine.start(arguments), timeout=_LONGEST_ROLE_SECONDS)
    for warning in run.warnings:
        print(warning, file=sys.stderr)
    results: list[dict[str, Any]] = run.report["results"]
    if errors := [result["error"] for result in results if "error" in result]:
        raise RuntimeError(errors[0])
    return [result | result["got"] for result in results]


def _of_graphs(result: dict[str, Any]) -> list[dict[str, Any]]:
    return [result[kind] for kind in _LAYERS if result[kind]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=int, default=360)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--codegen",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="without it every operator runs as in eager, and no C++ is built",
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="cachekit-") as folder, ThreadPoolExecutor() as pool:
        run = functools.partial(run_role, Path(folder), options=options)
        writer, stock = pool.map(run, ("writer", "stock"))
        reader, auditor = pool.map(run, ("reader", "auditor"))

    pairs = zip(reader, stock, strict=True)
    wrong = [
        (ours, theirs) for ours, theirs in pairs if not agree(ours["outcome"], theirs["outcome"])
    ]
    alarms = [outcome["name"] for outcome in auditor if outcome["faults"]]
    faults = [outcome["name"] for outcome in (*writer, *reader) if outcome["faults"]]
    for ours, theirs in wrong:
        print(f"wrong: {ours['name']}: {ours['outcome']!s:.300} for {theirs['outcome']!s:.300}")
    for label, names in (("false alarm", alarms), ("fault", faults)):
        print("".join(f"{label}: {name}\n" for name in names), end="")
    figures = {
        "programs": len(stock),
        "that stock torch runs": sum(isinstance(outcome["outcome"], list) for outcome in stock),
        "readers with a graph or trace hit": sum(
            any(counts["hits"] for counts in _of_graphs(outcome)) for outcome in reader
        ),
        "wrong results": len(wrong),
        "other faults": len(faults),
        "entries audited": sum(
            counts["bypass_reasons"].get("audited", 0)
            for outcome in auditor
            for counts in _of_graphs(outcome)
        ),
        "false alarms": len(alarms),
    }
    print("\n".join(f"{name}: {figure}" for name, figure in figures.items()))
    return int(bool(wrong or alarms or faults))


if __name__ == "__main__":
    sys.exit(main())
