"""Build an environment for each supported torch, run the suite in it, and print a table."""

import argparse
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from scripts.machines import PROJECT

VERSIONS = {"2.11": "2.11.0", "2.13-cpu": "2.13.0", "2.14": "2.14.1", "2.16": "2.16.0"}
_DESCRIBE = """
import importlib.util, platform, torch
triton = importlib.util.find_spec("triton") and __import__("triton").__version__
print(torch.__version__, "|", triton or "none", "|", platform.python_version())
"""


def build(folder: Path, name: str, base_python: str) -> str:
    python = str(folder / "bin" / "python")
    if not folder.exists():
        subprocess.run([base_python, "-m", "venv", folder], check=True)
    pip = [python, "-m", "pip", "--quiet"]
    install = ["install", f"torch=={VERSIONS[name]}", "--editable", f"{PROJECT}[test]"]
    subprocess.run([*pip, *install], check=True, stdout=sys.stderr)
    if name.endswith("-cpu"):  # Where only the CUDA build is to be had, it brings Triton along.
        subprocess.run([*pip, "uninstall", "--yes", "triton"], check=True, stdout=sys.stderr)
    return python


def run_suite(python: str, results: Path) -> tuple[str, bool]:
    results.unlink(missing_ok=True)
    pytest = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
    done = subprocess.run(
        [python, *pytest, f"--junitxml={results}"], cwd=PROJECT, stdout=sys.stderr
    )
    versions = subprocess.check_output([python, "-c", _DESCRIBE], text=True).strip()
    (suite,) = ElementTree.parse(results).getroot()
    total, failures, errors, skipped = (
        int(suite.attrib[name]) for name in ("tests", "failures", "errors", "skipped")
    )
    failed = failures + errors
    return (
        f"| {versions} | {total - failed - skipped} | {failed} | {skipped} |",
        not done.returncode,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--versions", nargs="+", choices=VERSIONS, default=list(VERSIONS))
    parser.add_argument("--folder", type=Path, default=PROJECT / ".matrix", help="kept for reuse")
    parser.add_argument("--python", default=sys.executable, help="for the new environments")
    options = parser.parse_args()

    rows = []
    for name in options.versions:
        print(f"== torch {name}", file=sys.stderr, flush=True)
        folder = options.folder.resolve() / name
        rows.append(run_suite(build(folder, name, options.python), folder / "results.xml"))
    print("| torch | Triton | Python | passed | failed | skipped |\n|---|---|---|---|---|---|")
    print("\n".join(row for row, _ in rows))
    return 0 if all(passed for _, passed in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
