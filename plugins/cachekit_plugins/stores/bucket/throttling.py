"""Tries again what a service has turned away for now, and sends less at once meanwhile."""

import contextlib
import functools
import itertools
import math
import random
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from cachekit import StoreError
from cachekit.provisional import StoreThread
from cachekit_plugins.stores.bucket.bucket_client import CONNECTIONS, NO_ANSWER

T = TypeVar("T")
R = TypeVar("R")

# This is within the default deadline, and over the second that GCS and R2 want between two writes.
RETRY_SECONDS = 1.3
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.25
_TOO_MANY_REQUESTS, _OVERLOADED = 429, (500, 502, 503, 504)
_FEWER_CONNECTIONS, _FEWER_FOR_SECONDS = 8, 2.0


class Throttled(StoreError):
    """The service works, but has turned one request away for as long as we could wait."""

    def __init__(self, cause: str = "the service limits the rate of requests") -> None:
        super().__init__(cause, some_keys=True)


class Pace:
    """The pace of one client's requests."""

    def __init__(self, status_of: Callable[[Exception], int | None]) -> None:
        self._status_of = status_of
        self._overloaded_at = self._answered_at = -math.inf

    def send(self, request: Callable[[], T], *, is_patient: bool = True) -> T:
        """Unless it `is_patient`, it does not wait for an object's turn to be written again."""
        started = time.monotonic()
        for attempt in itertools.count():
            try:
                answer = request()
                break
            except Exception as error:
                status, now = self._status_of(error), time.monotonic()
                if status == NO_ANSWER and not attempt:
                    continue  # The server may have closed an idle connection.
                is_late = now - started > RETRY_SECONDS
                if status == _TOO_MANY_REQUESTS and (is_late or not is_patient):
                    raise Throttled from None
                if status in _OVERLOADED and is_late and self._answered_at > started:
                    raise Throttled from None
                if is_late or status not in (_TOO_MANY_REQUESTS, *_OVERLOADED):
                    raise
            self._overloaded_at = now
            pause = min(_FIRST_PAUSE_SECONDS * 2**attempt, _LONGEST_PAUSE_SECONDS)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
        self._answered_at = time.monotonic()
        return answer

    def in_parallel(self, call: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Map on daemon threads. An executor's would hold up the exit, or refuse to start."""
        results: dict[int, R] = {}
        errors: list[Exception] = []
        pending = enumerate(items)

        def work(worker: int) -> None:
            for number, item in pending:
                try:
                    results[number] = call(item)
                except Exception as error:  # noqa: BLE001 - raised again on the calling thread
                    errors.append(error)
                if errors or worker >= self._connections():
                    return

        helpers = []
        with contextlib.suppress(RuntimeError):  # No thread starts once Python is shutting down.
            for worker in range(1, min(len(items), self._connections())):
                helper = StoreThread(functools.partial(work, worker))
                helper.start()
                helpers.append(helper)
        work(0)
        for helper in helpers:
            helper.join()
        if errors:
            raise errors.pop()
        return [results[number] for number in range(len(items))]

    def _connections(self) -> int:
        is_overloaded = time.monotonic() - self._overloaded_at < _FEWER_FOR_SECONDS
        return _FEWER_CONNECTIONS if is_overloaded else CONNECTIONS
