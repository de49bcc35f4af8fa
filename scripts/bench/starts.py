"""One job's stores and machines. Each start is a new process."""

import contextlib
import functools
import itertools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from scripts.bench.bench_jobs import Job
from scripts.delayed_link import DelayedLink
from scripts.machines import PROJECT, Machine, Run
from scripts.nullgpu import build
from scripts.redis_server import RedisServer, free_port

ROUND_TRIP_SECONDS = 0.020
_TORCHS_SWITCHES = ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE")
_GRAPH_FOLDERS = ("fxgraph", "aotautograd")
_PROGRAMS = ("bench/own_share.py", "bench/without_patch.py", "stacks/vllm_job.py")


@functools.cache
def has_a_card() -> bool:
    asks = [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    return not subprocess.run(asks, check=False).returncode


class Starts:
    """A cold start fills what the later ones start from."""

    def __init__(self, stack: contextlib.ExitStack, job: Job, python: str = sys.executable) -> None:
        self._root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cachekit-")))
        self._job, self._python = job, python
        self._numbers = itertools.count()
        self._torch, self._ours = (
            stack.enter_context(RedisServer(self._root / name)) for name in ("torch", "cachekit")
        )
        self.link = stack.enter_context(DelayedLink(self._ours.port, ROUND_TRIP_SECONDS))
        self._warm = self._machine()
        self._has_traces = False
        self.launches: object = None  # On a null GPU, these are the writer's.

    def eager(self) -> Run:
        return self._run(self._machine(), "--eager")

    def stock_cold(self) -> Run:
        shutil.rmtree(self._warm.root)
        self._warm = self._machine()
        return self.stock_warm()

    def stock_warm(self) -> Run:
        return self._run(self._warm)

    def torch_redis(self) -> Run:
        env = {
            **{f"TORCHINDUCTOR_{name}_REMOTE_CACHE": "1" for name in _TORCHS_SWITCHES},
            "TORCHINDUCTOR_REDIS_HOST": "127.0.0.1",
            "TORCHINDUCTOR_REDIS_PORT": str(self._torch.port),
            "CACHEKIT_DISABLE": "1",
        }
        with self._without_graphs():
            self._run(self._warm, **env)
        return self._run(self._machine(), **env)

    def mega_cache(self) -> Run:
        archive = self._root / "mega-cache"
        with self._without_graphs():
            self._run(self._warm, f"--save-mega-cache={archive}")
        return self._run(self._machine(), f"--load-mega-cache={archive}")

    def cold(self) -> Run:
        self._ours.client().flushall()
        self._has_traces = False
        run = self.empty()
        self.launches = run.report.get("launches")
        return run

    def empty(self, *flags: str, traces: bool = False, program: str = "", **env: str) -> Run:
        """Start on an empty machine with cachekit."""
        env |= {"CACHEKIT_URL": self.link.url, "CACHEKIT_TRACES": str(int(traces))}
        if traces and not self._has_traces:
            self._has_traces = True
            self.empty(traces=True)
        return self._run(self._machine(), *flags, program=program, **env)

    def stored_bytes(self) -> int:
        redis = self._ours.client()
        return sum(map(redis.strlen, redis.scan_iter("cachekit:1:default:[^h]*")))

    def _machine(self) -> Machine:
        root = self._root / f"machine{next(self._numbers)}"
        env = {"GLOO_SOCKET_IFNAME": "lo"}
        if self._job.on_gpu and not has_a_card():
            env |= build.environment() | {"NULLGPU_LOG": str(root / "gpu.log")}
        machine = Machine(root, env, self._python)
        for program in _PROGRAMS:
            machine.copy_in(PROJECT / "scripts" / program)
        return machine

    def _run(self, machine: Machine, *flags: str, program: str = "", **env: str) -> Run:
        usual, *arguments = self._job.command.split()
        torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={self._job.ranks}"]
        torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        launcher = torchrun if self._job.ranks > 1 else []
        (machine.root / "gpu.log").unlink(missing_ok=True)
        run = machine.finish(
            machine.start([*launcher, program or usual, *arguments, *flags], **env)
        )
        if machine is not self._warm:
            shutil.rmtree(machine.root)  # A precompiled header is large.
        return run

    @contextlib.contextmanager
    def _without_graphs(self) -> Iterator[None]:
        """torch uploads only what it compiles. With its binaries in place, that is soon done."""
        folders = [self._warm.root / "inductor" / name for name in _GRAPH_FOLDERS]
        for folder in folders:
            folder.rename(folder.with_suffix(".aside"))
        yield
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
            folder.with_suffix(".aside").rename(folder)
