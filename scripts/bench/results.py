"""The samples so far, in a file, so that an interrupted benchmark can go on."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

from scripts.bench.starts import has_a_card


def machine_summary() -> str:
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].split("\n")[0].strip("\t: ")
    origin = str(getattr(importlib.util.find_spec("torch"), "origin", ""))
    has_bytecode = os.path.exists(importlib.util.cache_from_source(origin))
    asks = ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]
    gpu = subprocess.check_output(asks, text=True).strip() if has_a_card() else "a null GPU"
    return (
        f"{os.cpu_count()} cores ({cpu or platform.machine()}) and {gpu}, "
        f"Python {platform.python_version()}, torch {importlib.metadata.version('torch')} "
        f"{'with' if has_bytecode else 'without'} `.pyc` files"
    )


def load(path: Path | None) -> dict[str, Any]:
    machine = machine_summary()
    if path is None or not path.exists():
        return {"machine": machine, "cases": {}}
    results: dict[str, Any] = json.loads(path.read_text())
    if results["machine"] != machine:
        raise SystemExit(f"{path} was measured on {results['machine']}. Remove it to start anew.")
    return results


def keep(results: dict[str, Any], path: Path | None) -> None:
    if path:
        path.with_suffix(".new").write_text(json.dumps(results))
        path.with_suffix(".new").replace(path)
