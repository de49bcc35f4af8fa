"""Runs a small job on three machines, and writes what the commands print into the manual."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from scripts.bench.tables import publish
from scripts.machines import PROJECT, Machine

_JOB = """
import socket, sys, torch
socket.gethostname = lambda: sys.argv[1]
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
with torch.no_grad():
    torch.compile(model)(torch.ones(8, 4))
"""
_THREADS = {"node-1": "2", "node-2": "2", "node-3": "1"}


def _output(store: Path, *arguments: str) -> str:
    """Tables are laid out only on a terminal. The output is short enough for its buffer."""
    env = {**os.environ, "TERM": "dumb", "COLUMNS": "100", "CACHEKIT_URL": str(store)}
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stdout:
        command = [sys.executable, "-m", "cachekit", *arguments]
        subprocess.run(command, env=env, stdout=stdout, stderr=subprocess.DEVNULL, check=True)
        return shown.read(4096).decode()


def _transcript(store: Path, command: str) -> str:
    lines = _output(store, *shlex.split(command)).splitlines()
    return "\n".join([f"$ cachekit {command}", *map(str.rstrip, lines)])


def _publish(section: str, page: str, *blocks: str) -> None:
    text = "\n\n".join(blocks)
    publish(f"manual {section}", f"```\n{text}\n```\n", PROJECT / "docs" / page)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="cachekit-") as folder:
        store, said = Path(folder, "store"), {}
        for host, threads in _THREADS.items():
            settings = {"CACHEKIT_URL": str(store), "CACHEKIT_LABELS": "release=two"}
            machine = Machine(Path(folder, host), settings | {"OMP_NUM_THREADS": threads})
            (machine.root / "work" / "serve.py").write_text(_JOB)
            said[host] = machine.run(["serve.py", host]).messages
        slow = _output(store, "runs").splitlines()[1].split()[0]
        _publish("summary", "misses.md", said["node-2"][-1])
        _publish("ls", "cli.md", _transcript(store, "ls --limit 4"))
        _publish("explain", "cli.md", _transcript(store, "explain"))
        runs = (_transcript(store, command) for command in ("runs", f"runs {slow}"))
        _publish("runs", "operations.md", *runs)


if __name__ == "__main__":
    main()
