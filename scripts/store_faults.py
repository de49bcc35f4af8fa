"""Each way in which a Redis server can fail a job. Run it to measure what each one costs."""

import contextlib
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from cachekit import plugin_manager
from cachekit.config import settings
from cachekit.engine.facade import CacheFacade
from cachekit.util import messages
from scripts.faulty_link import FaultyLink
from scripts.redis_server import RedisServer, free_port

PASSWORD = "hunter2-s3cret"
UNUSABLE = (
    "down",
    "silent",
    "dripping",
    "dripping fast",
    "cut mid-reply",
    "wrong password",
    "unknown name",
    "name server silent",
)
READABLE = ("out of memory", "replica", "no write rights")
LONGEST_LOSS_SECONDS = 2.0
_LINKS = {
    "silent": ("silent", 0.0),
    "dripping": ("drip", 0.5),
    "dripping fast": ("drip", 0.02),
    "cut mid-reply": ("cut", 0.0),
}


@contextlib.contextmanager
def broken(fault: str, server: RedisServer) -> Iterator[str]:
    """Gives `server` the fault, and yields the URL for a job. It has a password in it."""
    client = server.client()
    rights = ["+@read"] if fault == "no write rights" else ["+@all"]
    client.execute_command("ACL", "SETUSER", "job", "on", f">{PASSWORD}", "~cachekit:*", *rights)
    host, port, password = "127.0.0.1", server.port, PASSWORD
    with contextlib.ExitStack() as stack:
        if fault in _LINKS:
            port = stack.enter_context(FaultyLink(server.port, *_LINKS[fault])).port
        elif fault == "down":
            server.kill()
        elif fault == "wrong password":
            password += "-old"
        elif fault in ("unknown name", "name server silent"):
            host = "redis.invalid"
            stack.enter_context(_failing_resolver(hang=fault == "name server silent"))
        elif fault == "out of memory":
            client.config_set("maxmemory", 1)
        elif fault == "replica":
            client.execute_command("REPLICAOF", "127.0.0.1", free_port())
        yield f"redis://job:{password}@{host}:{port}"


@contextlib.contextmanager
def _failing_resolver(hang: bool) -> Iterator[None]:
    """In place of the real resolver, so that no query leaves this machine."""
    over = threading.Event()

    def getaddrinfo(*_: Any) -> None:
        if hang:
            over.wait()
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    with mock.patch("socket.getaddrinfo", getaddrinfo):
        yield
    over.set()


def seconds_for_a_job(url: str, disk: Path) -> float:
    """50 artifacts that are looked up, built and saved; then the exit."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(disk)
    cache = CacheFacade(
        settings.load({}, {"url": url, "namespace": disk.name}), plugin_manager.installed()
    )
    started = time.monotonic()
    for number in range(50):
        key = cache.make_key("test", "artifact", [str(number)], {})
        cache.load(key, dict)
        cache.save(key, lambda: {"file": os.urandom(10_000)}, 1.0)
    cache.close()
    return time.monotonic() - started


def main() -> int:
    messages.mute()
    losses = {}
    print("| fault | seconds lost |\n|---|---|")
    for fault in (*UNUSABLE, *READABLE):
        with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
            healthy = seconds_for_a_job(server.url, Path(folder) / "healthy")
            with broken(fault, server) as url:
                losses[fault] = seconds_for_a_job(url, Path(folder) / "faulty") - healthy
        print(f"| {fault} | {max(losses[fault], 0):.2f} |", flush=True)
    return int(max(losses.values()) > LONGEST_LOSS_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
