"""Tells work that goes on from work that is blocked, whatever it is blocked on.

CPU time cannot: a wait for a GPU or a collective spins. So progress is a Python stack that has not
been seen before, memory that a long native call touches, or CPU time of a new child process.
"""

import contextlib
import faulthandler
import glob
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

STALL_SECONDS = 6.0
# A loop that only polls also causes some page faults and CPU time, so less than this is no
# progress.
_PAGE_FAULTS, _CPU_TICKS = 256, 20
_MINOR_FAULTS, _CPU_TIMES = slice(7, 8), slice(11, 15)  # These index the fields of `stat`.
_STACK = re.compile(rb"^Thread 0x(\w+).*\n((?:  .*\n)*)", re.MULTILINE)


class Progress:
    """Watches the threads that hold leases. Any thread may ask, and sampling is shared."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle_seconds = self._sampled_at = 0.0
        self._seen: set[int] = set()
        self._latest, self._was_new = 0, True
        self._older_children: set[str] = set()
        self._faults = self._ticks = 0

    @property
    def pause(self) -> float:
        """Once in doubt it samples often, so that a loop that polls soon shows nothing new."""
        return STALL_SECONDS / (60 if self._idle_seconds else 6)

    def begin(self) -> None:
        """Call this for a first lease. A child from before, such as a data loader, is no helper."""
        self._seen, self._ticks, self._sampled_at = set(), 0, time.monotonic()
        self._older_children = set(_children_of("self"))

    def note(self) -> None:
        self._idle_seconds = 0.0

    def has_stalled(self, threads: Iterable[threading.Thread]) -> bool:
        with self._lock:
            if (elapsed := time.monotonic() - self._sampled_at) >= self.pause:
                self._sampled_at += elapsed
                # A long gap between samples means that the sampler was starved, so only a part of
                # it counts as idle.
                self._idle_seconds += min(elapsed, STALL_SECONDS / 6)
                with contextlib.suppress(OSError):
                    if self._threads_go_on(set(threads)) or self._children_go_on():
                        self.note()
            return self._idle_seconds > STALL_SECONDS

    def _threads_go_on(self, threads: set[threading.Thread]) -> bool:
        stacks = _stacks()
        position = hash(frozenset(stacks.get(thread.ident or 0) for thread in threads))
        faults = sum(_stat(f"self/task/{it.native_id}", _MINOR_FAULTS) for it in threads)
        is_computing = position == self._latest and faults - self._faults > _PAGE_FAULTS
        # Progress takes two new positions in a row, since even a polling loop reaches a rare line
        # now and then.
        was_new, self._was_new = self._was_new, position not in self._seen
        self._seen.add(position)
        self._latest, self._faults = position, faults
        return is_computing or (was_new and self._was_new)

    def _children_go_on(self) -> bool:
        ticks = sum(map(_cpu_ticks, set(_children_of("self")) - self._older_children))
        if has_changed := abs(ticks - self._ticks) >= _CPU_TICKS:
            self._ticks = ticks
        return has_changed


def _stacks() -> dict[int, bytes]:
    """`sys._current_frames` makes objects of live frames, and can deadlock (cpython#106883)."""
    with tempfile.TemporaryFile() as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return {int(thread, 16): stack for thread, stack in _STACK.findall(file.read())}


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError):  # The process or thread has just ended.
        return Path(path).read_bytes()
    return b""


def _stat(task: str, fields: slice) -> int:
    return sum(map(int, _read(f"/proc/{task}/stat").rpartition(b")")[2].split()[fields]))


def _children_of(process: str) -> Iterator[str]:
    for path in glob.glob(f"/proc/{process}/task/*/children"):
        yield from os.fsdecode(_read(path)).split()


def _cpu_ticks(process: str) -> int:
    return _stat(process, _CPU_TIMES) + sum(map(_cpu_ticks, _children_of(process)))
