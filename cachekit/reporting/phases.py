"""Where the time of a start went. Each moment counts once, however threads and phases overlap."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

# Where phases overlap, the earliest of these gets the time.
PHASES = ("waiting", "fetching", "loading", "compiling", "tracing")


class Phases:
    """The seconds of one process in each phase. `on_idle` is called when the last one has ended."""

    def __init__(self) -> None:
        self.on_idle: Callable[[], None] = lambda: None
        self._lock = threading.Lock()
        self._open = dict.fromkeys(PHASES, 0)
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._since = 0.0
        # A call of the compiler in which nothing misses has only made keys and loaded entries.
        self._in_compiler, self._has_missed = 0.0, False

    @property
    def is_busy(self) -> bool:
        return any(self._open.values())

    @contextlib.contextmanager
    def of(self, phase: str) -> Iterator[None]:
        self._change(phase, 1)
        try:
            yield
        finally:
            if self._change(phase, -1):
                self.on_idle()

    def note_miss(self) -> None:
        self._has_missed |= bool(self._open["compiling"])

    def seconds(self) -> dict[str, float]:
        with self._lock:
            return dict(self._seconds)

    def _change(self, phase: str, step: int) -> bool:
        """Return whether no phase is open any more."""
        with self._lock:
            now = time.monotonic()
            current = next((name for name in PHASES if self._open[name]), None)
            if current == "compiling":
                self._in_compiler += now - self._since
            elif current:
                self._seconds[current] += now - self._since
            self._since = now
            self._open[phase] += step
            if phase == "compiling" and not self._open[phase]:
                self._seconds["compiling" if self._has_missed else "loading"] += self._in_compiler
                self._in_compiler, self._has_missed = 0.0, False
            return not self.is_busy
