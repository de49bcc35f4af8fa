"""The ways to start one model. Each run is a new process, and is checked before it counts."""

import contextlib
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from scripts.delayed_link import DelayedLink
from scripts.machines import PROJECT, Machine, Run
from scripts.redis_server import RedisServer

ROUND_TRIP_SECONDS = 0.020
_TORCHS_SWITCHES = ("FX_GRAPH", "AUTOGRAD", "AUTOTUNE")
_GRAPH_FOLDERS = ("fxgraph", "aotautograd")

Sample = dict[str, float]


class Starts:
    """One model's stores and warm machines. A cold row fills what the later rows start from."""

    def __init__(
        self, stack: contextlib.ExitStack, arguments: list[str], env: dict[str, str]
    ) -> None:
        self._root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cachekit-")))
        self._arguments, self._env = arguments, env
        self._numbers = itertools.count()
        self._servers = {
            name: stack.enter_context(RedisServer(self._root / name))
            for name in ("torch", "cachekit", "traces")
        }
        self._links = {
            name: stack.enter_context(DelayedLink(server.port, ROUND_TRIP_SECONDS))
            for name, server in self._servers.items()
        }
        self._warm: dict[str, Machine] = {}

    def stock_cold(self) -> Run:
        self._warm["stock"] = self._machine()
        return self._run(self._warm["stock"])

    def stock_warm(self) -> Run:
        return self._run(self._warm["stock"])

    def torch_redis(self) -> Run:
        env = {
            **{f"TORCHINDUCTOR_{name}_REMOTE_CACHE": "1" for name in _TORCHS_SWITCHES},
            "TORCHINDUCTOR_REDIS_HOST": "127.0.0.1",
            "TORCHINDUCTOR_REDIS_PORT": str(self._servers["torch"].port),
            "CACHEKIT_DISABLE": "1",
        }
        if not self._servers["torch"].client().dbsize():
            with self._without_graphs(self._warm["stock"]) as producer:
                self._run(producer, **env)
        return self._run(self._machine(), **env)

    def mega_cache(self) -> Run:
        archive = self._root / "mega-cache"
        if not archive.exists():
            with self._without_graphs(self._warm["stock"]) as producer:
                self._run(producer, f"--save-mega-cache={archive}")
        return self._run(self._machine(), f"--load-mega-cache={archive}")

    def cold(self, store: str) -> Run:
        self._servers[store].client().flushall()
        self._warm[store] = self._machine()
        return self._run(self._warm[store], **self._settings(store))

    def empty(self, store: str, *flags: str, **env: str) -> Run:
        return self._run(self._machine(), *flags, **self._settings(store) | env)

    def on_loopback(self) -> Run:
        return self.empty("cachekit", CACHEKIT_URL=self._servers["cachekit"].url)

    def warm(self) -> Run:
        return self._run(self._warm["cachekit"], **self._settings("cachekit"))

    def edited(self) -> Run:
        return self.empty("cachekit", "--edited", CACHEKIT_MODE="read-only")

    def unknown_program(self) -> Run:
        """Only the lists of its graphs can help, as when another program uses the same model."""
        redis = self._servers["cachekit"].client()
        lists = list(redis.scan_iter("*:needs:program:*"))
        for name in lists:
            redis.rename(name, name + b":hidden")
        run = self.empty("cachekit", CACHEKIT_MODE="read-only")
        for name in lists:
            redis.rename(name + b":hidden", name)
        return run

    def sampled(self, store: str) -> Run:
        return self._run(self._machine(), program="own_share.py", **self._settings(store))

    def reads(self) -> int:
        return sum(link.reads for link in self._links.values())

    def stored_bytes(self) -> dict[str, int]:
        patterns = {
            "torch graphs": ("torch", "*"),
            "graphs": ("cachekit", "cachekit:1:default:[af][ox]*"),
            "entries": ("cachekit", "cachekit:1:default:[^h]*"),
            "entries with traces": ("traces", "cachekit:1:default:[^h]*"),
        }
        sizes = {}
        for name, (store, pattern) in patterns.items():
            redis = self._servers[store].client()
            keys = [key for key in redis.scan_iter(pattern) if b"autotune" not in key]
            sizes[name] = sum(map(redis.strlen, keys))
        return {name: size for name, size in sizes.items() if size}

    def _settings(self, store: str) -> dict[str, str]:
        return {
            "CACHEKIT_URL": self._links[store].url,
            "CACHEKIT_TRACES": str(int(store == "traces")),
        }

    def _machine(self) -> Machine:
        machine = Machine(self._root / f"machine{next(self._numbers)}", self._env)
        machine.copy_in(PROJECT / "scripts" / "bench" / "own_share.py")
        return machine

    def _run(self, machine: Machine, *flags: str, program: str = "workload.py", **env: str) -> Run:
        run = machine.finish(machine.start([program, *self._arguments, *flags], **env))
        if machine not in self._warm.values():
            shutil.rmtree(machine.root)  # A precompiled header is large.
        return run

    @contextlib.contextmanager
    def _without_graphs(self, machine: Machine) -> Iterator[Machine]:
        """torch uploads only what it compiles. With its binaries in place, that is soon done."""
        folders = [machine.root / "inductor" / name for name in _GRAPH_FOLDERS]
        for folder in folders:
            folder.rename(folder.with_suffix(".aside"))
        yield machine
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
            folder.with_suffix(".aside").rename(folder)


class Row(NamedTuple):
    """One way to start a model."""

    start: Callable[[Starts], Run]
    compiles: bool = False  # Such a row is slow, and may be repeated less often.
    hits_graphs: bool = True
    once: bool = False  # Its figure is a count or a share, and not its time.


ROWS = {
    "cold": Row(Starts.stock_cold, compiles=True, hits_graphs=False),
    "cachekit, cold": Row(lambda s: s.cold("cachekit"), compiles=True, hits_graphs=False),
    "traces, cold": Row(lambda s: s.cold("traces"), compiles=True, hits_graphs=False),
    "PyTorch's Redis": Row(Starts.torch_redis, compiles=True),
    "Mega-Cache": Row(Starts.mega_cache, compiles=True),
    "cachekit, edited": Row(Starts.edited, compiles=True, hits_graphs=False),
    "stock warm disk": Row(Starts.stock_warm),
    "cachekit, empty": Row(lambda s: s.empty("cachekit")),
    "traces, empty": Row(lambda s: s.empty("traces")),
    "cachekit, empty, loopback": Row(Starts.on_loopback),
    "cachekit, warm disk": Row(Starts.warm),
    "unknown program": Row(Starts.unknown_program, once=True),
    "sampled": Row(lambda s: s.sampled("cachekit"), once=True),
    "traces, sampled": Row(lambda s: s.sampled("traces"), once=True),
}


def measure(starts: Starts, name: str) -> Sample:
    reads_before = starts.reads()
    run = ROWS[name].start(starts)
    if problems := _problems(name, run):
        raise RuntimeError(f"in the row {name!r}, {' and '.join(problems)}:\n{run.stderr}")
    claims = run.report.get("cachekit")
    counted = ("first_step_seconds", "peak_bytes", "own_seconds", "own_calls_in_later_steps")
    return {
        **{figure: run.report[figure] for figure in counted if figure in run.report},
        **({"claimed_seconds": claims["seconds_saved"]} if claims else {}),
        "process_seconds": run.seconds,
        "compiler_runs": len(run.compiler_runs),
        "reads": starts.reads() - reads_before,
        "graphs": run.report["torch"].get("autograd_cache_hit", 0),
    }


def _problems(name: str, run: Run) -> list[str]:
    row, counts = ROWS[name], run.report["torch"]
    misses = counts.get("autograd_cache_miss", 0) + counts.get("fxgraph_cache_miss", 0)
    failed: dict[str, Any] = {
        "the result differs from eager": not run.report["agrees_with_eager"],
        # Stock torch asks its compiler questions even when it has nothing to build.
        "a compiler ran": run.compiler_runs and not row.compiles and "cachekit" in run.report,
        "a graph missed": row.hits_graphs and (misses or not counts.get("fxgraph_cache_hit")),
        "no graph missed": not row.hits_graphs and not misses,
        "Dynamo traced": "traces" in name and row.hits_graphs and run.report["calls_traced"],
        "cachekit warned": run.warnings,
    }
    return [problem for problem, happened in failed.items() if happened]
