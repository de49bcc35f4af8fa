"""A private Redis server on the loopback interface, for tests and measurements."""

import contextlib
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import redis


def is_installed(program: str = "redis-server") -> bool:
    return shutil.which(program) is not None


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class RedisServer:
    """A real server on the loopback interface."""

    def __init__(
        self, folder: Path, *options: str, program: str = "redis-server", port: int | None = None
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.port = port or free_port()
        # A sentinel must be given a file, in which it keeps its state.
        (folder / "server.conf").touch()
        self._command = [
            *(program, str(folder / "server.conf"), "--bind", "127.0.0.1"),
            *("--port", str(self.port), "--dir", str(folder)),
            *(() if "--sentinel" in options else ("--save", "")),
            *options,
        ]
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def url(self) -> str:
        return f"redis://127.0.0.1:{self.port}"

    def client(self, **options: Any) -> Any:
        return redis.Redis("127.0.0.1", self.port, protocol=2, **options)

    def start(self) -> "RedisServer":
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        give_up = time.monotonic() + 20
        while self._process.poll() is None and time.monotonic() < give_up:
            if is_listening(self.port):
                return self
            time.sleep(0.01)
        self.kill()
        raise RuntimeError(f"this server did not start: {' '.join(self._command)}")

    def send_signal(self, number: int) -> None:
        if self._process:
            self._process.send_signal(number)

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()

    def __enter__(self) -> "RedisServer":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()


def wait_until(condition: Callable[[], object], seconds: float = 60) -> None:
    give_up = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up:
            raise TimeoutError(f"it did not happen within {seconds} s")
        time.sleep(0.01)


def _knows_every_slot(node: RedisServer) -> bool:
    # Where full coverage is not required, a node is "ok" before it has heard of the others' slots.
    info = node.client().cluster("INFO")
    return bool(info["cluster_state"] == "ok" and int(info["cluster_slots_ok"]) == 16384)


@contextlib.contextmanager
def cluster(
    folder: Path, *options: str, each: Sequence[Sequence[str]] = ((), (), ())
) -> Iterator[list[RedisServer]]:
    """Three primaries, each with a third of the slots. `each` has further options for each node."""
    with contextlib.ExitStack() as stack:
        nodes: list[RedisServer] = []
        bus_ports = []
        for number, (first, last) in enumerate([(0, 5460), (5461, 10922), (10923, 16383)]):
            bus_ports.append(free_port())
            settings = ("--cluster-enabled", "yes", "--cluster-port", str(bus_ports[-1]))
            node = stack.enter_context(
                RedisServer(folder / f"node{number}", *settings, *options, *each[number])
            )
            node.client().execute_command("CLUSTER ADDSLOTSRANGE", first, last)
            node.client().execute_command("CLUSTER SET-CONFIG-EPOCH", number + 1)
            for other, bus_port in zip(nodes, bus_ports, strict=False):
                node.client().execute_command("CLUSTER MEET", "127.0.0.1", other.port, bus_port)
            nodes.append(node)
        wait_until(lambda: all(_knows_every_slot(node) for node in nodes))
        yield nodes
