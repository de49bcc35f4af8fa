"""A real deadline for a call to a store, which counts only the time that the store itself takes.

Socket timeouts restart with every byte and do not cover DNS. A wall clock would blame the store
when this process is stopped, or when other threads keep the GIL from the one that talks to it.
"""

import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

TICK_SECONDS = 0.02
IO_THREAD = "cachekit-io"  # A store's helper threads have this name, so that they are watched too.
# A tick that is this late had to wait for the GIL, which changes hands every 5 ms, or for a CPU.
_LATE_SECONDS = 0.002
_LONGEST_TICK_SECONDS = 0.1
_RECENT_SECONDS = 0.25
# A little of a stall still counts, so that the wait stays bounded for a store that drips.
_SHARE_OF_A_STALL = 0.05


class StoreClock:
    """The time for which a store has kept a thread waiting. The waiter ticks it as it waits."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._last_tick = self._last_move = time.monotonic()
        self._positions: list[object] = []

    def tick(self, worker: threading.Thread | None) -> None:
        now = time.monotonic()
        elapsed, self._last_tick = now - self._last_tick, now
        if elapsed > TICK_SECONDS + _LATE_SECONDS:
            positions, before = _positions_of(worker), self._positions
            if before and positions != before:
                self._last_move = now
            self._positions = positions
            # A worker that gets on whenever it may run is waiting for us, and not for the store.
            if now - self._last_move < _RECENT_SECONDS:
                elapsed *= _SHARE_OF_A_STALL
        self.seconds += min(elapsed, _LONGEST_TICK_SECONDS)


def _positions_of(worker: threading.Thread | None) -> list[object]:
    """Return where each thread is. No frame is kept, since it would keep its variables alive."""
    threads = [t for t in threading.enumerate() if t is worker or t.name == IO_THREAD]
    # A table of frames that stayed in a variable would hold this frame, and so be in a cycle.
    frames = filter(None, (sys._current_frames().get(thread.ident or 0) for thread in threads))
    return [[(step.f_code, line) for step, line in traceback.walk_stack(top)] for top in frames]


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

    # It is a daemon, because a pool's stuck threads would hold up the exit.
    worker = threading.Thread(target=run, name="cachekit-read", daemon=True)
    worker.start()
    while not done.wait(TICK_SECONDS):
        spent.tick(worker)
        if spent.seconds >= due and not done.is_set():
            raise TimeoutError
    spent.tick(worker)
    if errors:
        raise errors.pop()  # Left in the list, it would keep the caller's stack in a cycle.
    return results.pop()
