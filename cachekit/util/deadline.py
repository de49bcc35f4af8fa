"""A real deadline for a call to a store, which counts only the time that the store itself takes.

Socket timeouts restart with every byte and do not cover DNS. A wall clock would blame the store
when this process is stopped, or when other threads keep the GIL from the one that talks to it.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

TICK_SECONDS = 0.02
# A tick that is this late had to wait for the GIL, which changes hands every 5 ms, or for a CPU.
_LATE_SECONDS = 0.002
_LONGEST_TICK_SECONDS = 0.1
_RECENT_SECONDS = 0.25
# This share of the time counts even while the store's thread is starved, so that the wait for a
# dripping store stays bounded.
_SHARE_OF_A_STALL = 0.05


class StoreThread(threading.Thread):
    """A daemon that talks to a store. A pool's stuck threads would hold up the exit."""

    def __init__(self, target: Callable[[], object], name: str = "cachekit-io") -> None:
        super().__init__(target=target, name=name, daemon=True)
        self._cpu_clock: int | None = None
        self._awaited: StoreThread | None = None

    def run(self) -> None:
        if sys.platform == "linux":  # Only Linux runs jobs, but the command line is used elsewhere.
            self._cpu_clock = time.pthread_getcpuclockid(threading.get_ident())
        super().run()

    def join(self, timeout: float | None = None) -> None:
        if isinstance(waiter := threading.current_thread(), StoreThread):
            waiter._awaited = self
        super().join(timeout)

    def cpu_time(self) -> int:
        """Its own, and that of a thread that it joins. Asking for the GIL takes a little."""
        own = 0
        with contextlib.suppress(OSError):  # The thread has ended.
            own = time.clock_gettime_ns(self._cpu_clock) if self._cpu_clock else 0
        return own + (self._awaited.cpu_time() if self._awaited else 0)


class StoreClock:
    """The time for which a store has kept a thread waiting. The waiter ticks it as it waits."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_tick = self._last_move = time.monotonic()
        self._cpu_time = 0

    def tick(self, worker: StoreThread | None) -> None:
        now = time.monotonic()
        elapsed, self._last_tick = now - self._last_tick, now
        if elapsed > TICK_SECONDS + _LATE_SECONDS:
            before, self._cpu_time = self._cpu_time, worker.cpu_time() if worker else 0
            if before and self._cpu_time != before:
                self._last_move = now
            # A thread whose CPU clock moves is waiting for the GIL, and not for the store.
            if now - self._last_move < _RECENT_SECONDS:
                elapsed *= _SHARE_OF_A_STALL
        self.seconds += min(elapsed, _LONGEST_TICK_SECONDS)


def call_within(
    seconds: float, call: Callable[[Callable[[], None]], T], clock: StoreClock | None = None
) -> T:
    """Run `call(progress)` on a thread. Raise TimeoutError after `seconds` without progress."""
    done = threading.Event()
    results: list[T] = []
    errors: list[Exception] = []
    spent, due = clock or StoreClock(), seconds

    def progress() -> None:
        nonlocal due
        due = spent.seconds + seconds

    def run() -> None:
        try:
            results.append(call(progress))
        except Exception as error:  # noqa: BLE001 - raised again on the calling thread
            errors.append(error)
        finally:
            done.set()

    worker = StoreThread(run, "cachekit-read")
    worker.start()
    while not done.wait(TICK_SECONDS):
        spent.tick(worker)
        if spent.seconds >= due and not done.is_set():
            raise TimeoutError
    spent.tick(worker)
    if errors:
        raise errors.pop()  # Left in the list, it would keep the caller's stack in a cycle.
    return results.pop()
