"""Holds back the builds of C++ kernels that missed, and starts them when the first is needed.

By then it is known how many have missed, which decides whether a precompiled header pays off.
"""

import threading
from collections.abc import Callable


class BuildQueue(threading.local):
    """The builds of one compiling thread."""

    def __init__(self) -> None:
        self._queued: list[Callable[[], object]] = []
        self.starting = 0
        self.rounds = 0  # In one round, each compile thread builds one kernel.
        self.some_hit = False
        self.side_by_side = 1  # So many of the builds that are starting run at once.

    def add(self, start: Callable[[], object]) -> None:
        self._queued.append(start)

    def start_all(self) -> None:
        from torch._inductor.async_compile import get_compile_threads

        queued, self._queued = self._queued, []
        self.rounds += -(-len(queued) // max(get_compile_threads(), 1))
        self.side_by_side = max(1, min(len(queued), get_compile_threads()))
        self.starting += 1
        try:
            for start in queued:
                start()
        finally:
            self.starting -= 1
