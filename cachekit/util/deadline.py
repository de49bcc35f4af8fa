"""A real deadline for a call. Socket timeouts restart with every byte and do not cover DNS."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def call_within(seconds: float, call: Callable[[Callable[[], None]], T]) -> T:
    """Run `call(progress)` on a thread. Raise TimeoutError after `seconds` without progress."""
    done = threading.Event()
    results: list[T] = []
    errors: list[Exception] = []
    due = 0.0

    def progress() -> None:
        nonlocal due
        due = time.monotonic() + seconds

    def run() -> None:
        try:
            results.append(call(progress))
        except Exception as error:  # noqa: BLE001 - raised again on the calling thread
            errors.append(error)
        finally:
            done.set()

    progress()
    # A daemon and not a pool, whose stuck threads would hold up the exit.
    threading.Thread(target=run, name="cachekit-read", daemon=True).start()
    while not done.wait(max(0.0, due - time.monotonic())):
        if time.monotonic() >= due:
            raise TimeoutError
    if errors:
        raise errors.pop()  # Left in the list, it would keep the caller's stack in a cycle.
    return results[0]
