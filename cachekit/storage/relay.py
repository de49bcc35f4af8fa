"""Lets compile workers use their parent's store, so that a node needs few connections.

Eight ranks with 32 workers each would otherwise open 256.
"""

import contextlib
import os
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, NamedTuple

from cachekit.api.store import Store
from cachekit.errors import StoreError
from cachekit.util.messages import error_text

CALLS_AT_ONCE = 8


class Address(NamedTuple):
    """Where a relay listens, and the password that it asks for."""

    socket: str
    password: bytes
    latency_seconds: float


def _no_progress() -> None:
    """The worker keeps the deadline, and the entries of a kernel are small."""


class Relay:
    """The parent's side. It serves until the process ends, since workers outlive `disable()`."""

    def __init__(self, store: Callable[[], Store | None], latency_seconds: float) -> None:
        self._store = store
        self._permits = threading.Semaphore(CALLS_AT_ONCE)
        # An abstract socket needs no folder, whose path might be too long for one.
        self.address = Address(f"\0cachekit-{uuid.uuid4().hex}", os.urandom(32), latency_seconds)
        self._listener = Listener(self.address.socket, backlog=128, authkey=self.address.password)
        threading.Thread(target=self._accept, name="cachekit-relay", daemon=True).start()

    def _accept(self) -> None:
        while True:
            with contextlib.suppress(AuthenticationError, ConnectionError, EOFError):
                worker = self._listener.accept()
                threading.Thread(target=self._serve, args=[worker], daemon=True).start()

    def _serve(self, worker: Connection) -> None:
        with worker, contextlib.suppress(OSError, EOFError):  # Inductor kills its workers.
            while True:
                worker.send(self._answer(*worker.recv()))

    def _answer(self, method: str, arguments: tuple[Any, ...]) -> object:
        with self._permits:
            try:
                if (store := self._store()) is None:
                    return StoreError("the parent process has stopped using it")
                return getattr(store, method)(*arguments)
            except Exception as error:  # noqa: BLE001 - a plugin may raise anything
                return error if isinstance(error, StoreError) else StoreError(error_text(error))


class RelayedStore(Store):
    """The worker's side."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self.latency_seconds = address.latency_seconds
        self._idle: deque[Connection] = deque()

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            parent = self._idle.pop()
        except IndexError:
            parent = Client(self._address.socket, authkey=self._address.password)
        parent.send((method, arguments))
        answer = parent.recv()
        self._idle.append(parent)
        if isinstance(answer, StoreError):
            raise answer
        return answer

    def get(
        self, keys: Sequence[str], limit: int, progress: Callable[[], None]
    ) -> list[bytes | None]:
        return list(self._call("get", keys, limit, _no_progress))

    def put(self, key: str, value: bytes, ttl: int | None) -> None:
        self._call("put", key, value, ttl)

    def delete(self, keys: Sequence[str]) -> None:
        self._call("delete", keys)

    def scan(self, prefix: str) -> Iterator[str]:
        raise StoreError("a compile worker cannot list the store")

    def peek(self, keys: Sequence[str], length: int) -> list[tuple[bytes, int] | None]:
        return list(self._call("peek", keys, length))

    def touch(self, keys: Sequence[str], ttl: int | None) -> list[bool]:
        return list(self._call("touch", keys, ttl))

    def members(self, keys: Sequence[str], limit: int) -> list[dict[str, float]]:
        return list(self._call("members", keys, limit))

    def add_members(
        self, additions: Mapping[str, Sequence[str]], limit: int, ttl: int | None
    ) -> None:
        self._call("add_members", additions, limit, ttl)

    def add_counts(self, key: str, amounts: Mapping[str, float], ttl: int | None) -> None:
        self._call("add_counts", key, amounts, ttl)

    def lease(self, key: str, holder: str, seconds: float) -> str:
        return str(self._call("lease", key, holder, seconds))

    def release(self, key: str, holder: str) -> None:
        self._call("release", key, holder)

    def close(self) -> None:
        self._idle.clear()
