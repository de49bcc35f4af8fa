"""Stops the calls to a failed store, and finds out in the background when it is back."""

import contextlib
import threading
from collections.abc import Callable

from cachekit.errors import StoreError

FIRST_RETRY_SECONDS = 5.0
LONGEST_RETRY_SECONDS = 300.0


class Breaker:
    """A circuit breaker. It is open while `fault` is set."""

    def __init__(self) -> None:
        self.fault: StoreError | None = None
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def trip(self, fault: StoreError, probe: Callable[[], object]) -> bool:
        """Stay open until `probe` succeeds. Returns False if it was open already."""
        with self._lock:
            if self.fault:
                return False
            self.fault = fault._detached()
        with contextlib.suppress(RuntimeError):  # No thread starts once Python is shutting down.
            threading.Thread(
                target=self._retry, args=(probe,), name="cachekit-probe", daemon=True
            ).start()
        return True

    def stop(self) -> None:
        self._stopped.set()

    def _retry(self, probe: Callable[[], object]) -> None:
        delay = FIRST_RETRY_SECONDS
        while not self._stopped.wait(delay):
            try:
                probe()
            except Exception:  # noqa: BLE001 - whatever the cause, it is still down
                delay = min(2 * delay, LONGEST_RETRY_SECONDS)
            else:
                self.fault = None
                return
