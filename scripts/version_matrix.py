"""Runs the whole suite on each supported torch, with a different Python for each.

An environment takes 6 GB, so it is deleted once its tests pass. One that has failures is kept, and
the next run repeats only those tests. The Pythons come from conda-forge, through micromamba.
"""

import argparse
import collections
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from scripts.bench import results, tables
from scripts.machines import PROJECT

PYTHON_OF = {
    "2.11.0": "3.12",
    "2.12.1": "3.10",
    "2.13.0": "3.11",
    "2.14.1": "3.11",
    "2.15.0": "3.13",
    "2.16.0": "3.14",
}
WITHOUT_TRITON = "2.13.0"
OUTCOMES = ("passed", "failed", "skipped")
_HEAD = ["torch", "Triton", "Python", *OUTCOMES]
_VERSIONS = """
import importlib.util, platform, torch
triton = importlib.util.find_spec("triton") and __import__("triton").__version__
print(torch.__version__, triton or "none", platform.python_version())
"""


def _run(*command: str | Path) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


def build(folder: Path, torch: str) -> Path:
    python = folder / "bin" / "python"
    if not python.exists():
        wanted = ("--channel", "conda-forge", f"python={PYTHON_OF[torch]}")
        _run("micromamba", "create", "--quiet", "--yes", "--prefix", folder / "base", *wanted)
        _run(folder / "base" / "bin" / "python", "-m", "venv", folder)
    pip = (python, "-m", "pip", "--quiet")
    _run(*pip, "install", f"torch=={torch}", "--editable", f"{PROJECT}[test]")
    if torch == WITHOUT_TRITON:
        _run(*pip, "uninstall", "--yes", "triton")
    return python


def run_suite(python: Path, *options: str) -> dict[str, str]:
    """Return the outcome of each test that ran."""
    folder = python.parents[1]
    (report := folder / "results.xml").unlink(missing_ok=True)
    parallel = ("-n", "auto", "--maxprocesses", "4", "--dist", "worksteal")
    files = (f"--junitxml={report}", "-o", f"cache_dir={folder / 'pytest'}")
    command = [str(python), "-m", "pytest", "-q", *parallel, *files, *options]
    done = subprocess.run(command, cwd=PROJECT, stdout=sys.stderr)
    if done.returncode > 1:  # pytest stopped early, so tests are missing from its report.
        done.check_returncode()
    outcomes = {}
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "skipped" if "skipped" in tags else "passed"
        name = f"{case.get('classname')}::{case.get('name')}"
        outcomes[name] = "failed" if tags & {"failure", "error"} else outcome
    return outcomes


def publish(row: list[str]) -> None:
    """The rows of other releases stay, since the whole matrix takes hours."""
    page = PROJECT / "docs" / "support.md"
    lines = tables.published("matrix", page).splitlines()[2:]
    rows = [*(line.strip("| ").split(" | ") for line in lines), row]
    by_release = {cells[0].partition("+")[0]: cells for cells in rows}
    kept = [by_release[release] for release in PYTHON_OF if release in by_release]
    tables.publish("matrix", tables.table(_HEAD, kept) + "\n", page)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", nargs="+", choices=PYTHON_OF, default=list(PYTHON_OF))
    parser.add_argument("--folder", type=Path, default=PROJECT / ".matrix", help="has the results")
    parser.add_argument("--keep", action="store_true", help="delete no environment")
    parser.add_argument("--publish", action="store_true", help="write docs/support.md")
    options = parser.parse_args()
    options.folder.mkdir(exist_ok=True)

    rows, failures = [], 0
    for torch in options.versions:
        folder, path = options.folder.resolve() / torch, options.folder / f"{torch}.json"
        found = results.load(path)
        if not found["cases"] or "failed" in found["cases"].values():
            python = build(folder, torch)
            rerun = run_suite(python, *(["--last-failed"] if found["cases"] else []))
            # A failed test that has not run again no longer exists.
            found["cases"] = {k: v for k, v in found["cases"].items() if v != "failed"} | rerun
            found["versions"] = subprocess.check_output([python, "-c", _VERSIONS], text=True)
            results.keep(found, path)
        counts = collections.Counter(found["cases"].values())
        rows.append([*found["versions"].split(), *(str(counts[name]) for name in OUTCOMES)])
        failures += counts["failed"]
        if options.publish:
            publish(rows[-1])
        if not counts["failed"] and not options.keep and folder.exists():
            shutil.rmtree(folder)
    print(tables.table(_HEAD, rows))
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
