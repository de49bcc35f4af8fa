"""Keeps work on threads that overlap from being counted twice."""

import collections
import threading
import time

_REMEMBERED = 4096


class WallTime:
    """The spans of the work that has been saved, each with its thread."""

    def __init__(self) -> None:
        self._spans: collections.deque[tuple[float, float, int]] = collections.deque(
            maxlen=_REMEMBERED
        )
        self._lock = threading.Lock()

    def share_of(self, seconds: float) -> float:
        """The part of the work that ends now for which no other thread has been credited.

        On one thread, work overlaps only where it nests, and a reader counts only the outermost.
        """
        end, thread = time.monotonic(), threading.get_ident()
        reached = end - seconds
        with self._lock:
            others = sorted(it for it in self._spans if it[2] != thread and it[1] > reached)
            self._spans.append((reached, end, thread))
        for start, stop, _ in others:
            seconds -= max(0.0, stop - max(start, reached))
            reached = max(reached, stop)
        return seconds
