"""Simulated machines: new processes whose every folder starts empty."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).resolve().parent.parent
COMPILERS = ("g++", "gcc", "c++", "cc", "clang", "clang++")
_NOT_INHERITED = (
    *("CACHEKIT_", "TORCH", "TRITON_", "XDG_", "ATEN_", "PYTEST_", "CXX", "CC"),
    "PYTHONDONTWRITEBYTECODE",  # An installed package has its bytecode; a checkout must get it.
)


@dataclass(frozen=True)
class Run:
    """What one program did on a machine."""

    returncode: int
    stderr: str
    seconds: float
    compiler_runs: list[str]
    report: dict[str, Any]

    @property
    def messages(self) -> list[str]:
        return [line for line in self.stderr.splitlines() if line.startswith("cachekit")]

    @property
    def warnings(self) -> list[str]:
        """cachekit's messages, without the summary."""
        return [line for line in self.messages if not line.endswith((" s saved", " s lost"))]

    def count(self, kind: str, counter: str) -> Any:
        """One of `cachekit.stats()`'s counters, for one kind of artifact."""
        default: object = {} if counter.endswith("reasons") else 0
        return self.report["cachekit"]["kinds"].get(kind, {}).get(counter, default)


class Machine:
    """Compilers are counted by shims on PATH and TRITON_PTXAS_PATH, which see workers too."""

    def __init__(
        self,
        root: Path,
        env: Mapping[str, str] | None = None,
        python: str = sys.executable,
        compiler_flags: str = "",
    ) -> None:
        self.root = root
        self.python = python
        self._log = root / "compilers.log"
        self._report = root / "report.json"
        for folder in ("home", "tmp", "work", "shims"):
            (root / folder).mkdir(parents=True)
        for name in COMPILERS:
            if real := shutil.which(name):
                self._shim(name, real, compiler_flags)
        programs = os.path.dirname(sys.executable)  # ninja is there.
        self.env = {
            **{k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)},
            "HOME": str(root / "home"),
            "TMPDIR": str(root / "tmp"),
            "USER": root.name,
            "LOGNAME": root.name,
            "TORCHINDUCTOR_CACHE_DIR": str(root / "inductor"),
            "TRITON_CACHE_DIR": str(root / "triton"),
            "PATH": os.pathsep.join([str(root / "shims"), os.environ["PATH"], programs]),
            "MACHINE_REPORT": str(self._report),
            **self._shim_ptxas(),
            **(env or {}),
        }
        # Beside the programs and not on PYTHONPATH, so that the checkout stays out of sight.
        for name in ("probe.py", "workload.py", "models.py", "nullgpu/device_log.py"):
            self.copy_in(PROJECT / "scripts" / name)

    def copy_in(self, program: Path) -> str:
        shutil.copy(program, self.root / "work")
        return program.name

    def start(self, arguments: Sequence[str], **env: str) -> "subprocess.Popen[bytes]":
        self._reset()
        with open(self.root / "stderr.log", "wb") as stderr:
            return subprocess.Popen(
                [self.python, *arguments],
                cwd=self.root / "work",
                env={**self.env, **env},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
            )

    def finish(
        self,
        process: "subprocess.Popen[bytes]",
        *,
        check: bool = True,
        tick: Callable[[float, int], None] | None = None,
        timeout: float = 1200,
    ) -> Run:
        """Wait for `process`, calling `tick(seconds, compiler runs)` every second."""
        try:
            while process.poll() is None:
                elapsed = time.monotonic() - self._started
                if elapsed > timeout:
                    raise TimeoutError(f"{process.args!r} ran for over {timeout} s")
                if tick:
                    tick(elapsed, len(self._compiler_runs()))
                try:
                    process.wait(1)
                except subprocess.TimeoutExpired:
                    continue
        finally:
            process.kill()
        seconds = time.monotonic() - self._started
        stderr = (self.root / "stderr.log").read_text(errors="replace")
        if check and process.returncode:
            raise RuntimeError(f"{self.root.name} exited with {process.returncode}:\n{stderr}")
        report = json.loads(self._report.read_text()) if self._report.exists() else {}
        return Run(process.returncode, stderr, seconds, self._compiler_runs(), report)

    def run(self, arguments: Sequence[str], *, check: bool = True, **env: str) -> Run:
        return self.finish(self.start(arguments, **env), check=check)

    def _reset(self) -> None:
        self._log.write_text("")
        self._report.unlink(missing_ok=True)
        self._started = time.monotonic()

    def _compiler_runs(self) -> list[str]:
        # Triton's key holds the version of ptxas, so asking for that is no build.
        runs = self._log.read_text().splitlines()
        return [run for run in runs if not (run.startswith("ptxas") and run.endswith(" --version"))]

    def _shim(self, name: str, real: str, flags: str = "") -> Path:
        path = self.root / "shims" / name
        log, target = shlex.quote(str(self._log)), shlex.quote(real)
        path.write_text(f'#!/bin/sh\necho "{name} $*" >> {log}\nexec {target} "$@" {flags}\n')
        path.chmod(0o755)
        return path

    def _shim_ptxas(self) -> dict[str, str]:
        triton = importlib.util.find_spec("triton")
        if triton is None or triton.origin is None:
            return {}
        tools = Path(triton.origin).parent / "backends" / "nvidia" / "bin"
        # Triton has a second one for newer GPUs, which from 3.9 on include sm_90.
        return {
            f"TRITON_{name.upper().replace('-', '_')}_PATH": str(
                self._shim(name, str(tools / name))
            )
            for name in ("ptxas", "ptxas-blackwell")
        }
