"""One compile for a fleet: the first process to miss takes a lease, and the others wait for it.

It cannot deadlock. A lease ends with the call that took it, whatever became of its work.
A thread waits only while it holds no lease of the same or a later stage, and stages are ordered.
And every wait is bounded.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
import os
import random
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from cachekit.errors import StoreError
from cachekit.key import Key, escape
from cachekit.messages import warn_once
from cachekit.store import Store
from cachekit.writer import Note

if TYPE_CHECKING:
    from cachekit.cache import Cache

LEASE_SECONDS = 8.0  # How long a dead holder is waited for. It is renewed four times as often.
LONGEST_HOLD_SECONDS = 1800.0
# A kernel that talks to other ranks never ends its benchmark while they wait for its lease.
STALLED_TUNING_SECONDS = 30.0
_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.05, 1.0


class Stage(enum.IntEnum):
    """The work of one stage may need that of a later one, and never that of an earlier one."""

    TRACING = 0
    COMPILING = 1
    CHOOSING = 2  # Between kernels, by their timings.
    TUNING = 3  # Of one kernel.
    BUILDING = 4


class Taken(BaseException):
    """Another process is at this work. It is no `Exception`, so that compilers let it through."""


class _Held:
    def __init__(self, cache: Cache, name: str, holder: str, stage: int) -> None:
        self.stage = stage
        self._cache, self._name, self._holder = cache, name, holder
        self._ended = threading.Event()
        self._busy = threading.Lock()  # A renewal must not come after the release.
        threading.Thread(target=self._renew, name="cachekit-lease", daemon=True).start()

    def release(self) -> None:
        """Through the writer's queue, so that it follows the uploads that the waiters are after."""

        def write(store: Store) -> None:
            with self._busy:
                self._ended.set()
            store.release(self._name, self._holder)

        self._cache.submit(Note(write, frees_space=True, finally_=self._ended.set))

    def _renew(self) -> None:
        give_up = time.monotonic() + LONGEST_HOLD_SECONDS
        while not self._ended.wait(LEASE_SECONDS / 4) and time.monotonic() < give_up:
            if self.stage == Stage.TUNING and self._cache.leases.has_stalled():
                return
            with self._busy, contextlib.suppress(StoreError):
                if self._ended.is_set():
                    return
                if _ask(self._cache, self._name, self._holder, polling=True) != self._holder:
                    return


@dataclass
class Budget:
    """Shared by all the waits of one graph. It runs from the first of them."""

    give_up: float | None = None  # By `time.monotonic`, which all processes of a machine share.

    def start(self, seconds: float) -> float:
        if self.give_up is None:
            self.give_up = time.monotonic() + seconds
        return self.give_up


@dataclass
class _Scope:
    outer: _Scope | None
    budget: Budget
    patient: bool
    taken: list[_Held] = field(default_factory=list)

    def held(self) -> list[_Held]:
        return self.taken + (self.outer.held() if self.outer else [])


_scope: ContextVar[_Scope | None] = ContextVar("cachekit_lease_scope", default=None)


def current_budget() -> Budget:
    scope = _scope.get()
    return scope.budget if scope else Budget()


class Leases:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._name = f"{escape(socket.gethostname())[:64]}:{os.getpid()}:{uuid.uuid4().hex[:6]}"
        self._numbers = itertools.count()
        self._working_on: list[_Held] = []  # On any thread: a backward is compiled on another.
        self._last_progress = 0.0
        self._no_waits_until = 0.0

    @contextlib.contextmanager
    def scope(self, *, budget: Budget | None = None, patient: bool = True) -> Iterator[None]:
        """Around a call that compiles or tunes. The leases taken inside it end with it.

        Inside a scope that is not `patient`, a build raises `Taken` instead of waiting. One that is
        given a `budget` stands alone, as the job of a forked worker must.
        """
        outer = None if budget else _scope.get()
        scope = _Scope(outer, budget or current_budget(), patient and (not outer or outer.patient))
        reset = _scope.set(scope)
        try:
            yield
        finally:
            _scope.reset(reset)
            for held in scope.taken:
                self._end(held)

    def claim(self, key: Key, *, stage: int) -> None:
        """Before a lookup that is expected to miss. With the lease taken, one look is enough.

        This never waits for another holder.
        """
        if (scope := self._scope_for(stage)) is not None:
            name, me = key.hint("lease"), self._new_holder()
            with contextlib.suppress(StoreError):  # It has been reported.
                if _ask(self._cache, name, me, polling=False) == me:
                    self._hold(scope, name, me, stage)

    def share(
        self,
        key: Key,
        look_again: Callable[[], object],
        *,
        stage: int,
        holders: int,
        costly: bool = True,
    ) -> None:
        """After a miss: return once `look_again` finds it, or it is this process's turn to compile.

        At most `holders` others are waited for in turn. Were there no such limit, a graph that
        cannot be stored would be compiled by a whole fleet, one machine after the other.

        A holder may have finished just after our miss. To rule that out takes a round trip, which
        only a `costly` stage is worth.
        """
        if (scope := self._scope_for(stage)) is None:
            return
        name, me = key.hint("lease"), self._new_holder()
        wait = self._cache.settings.wait
        with contextlib.suppress(StoreError):  # It has been reported, and we compile.
            holder = _ask(self._cache, name, me, polling=False)
            was_free = holder == me
            for _ in range(holders):
                # Or an earlier one of ours, which only waits for its uploads.
                if holder.startswith(self._name) or time.monotonic() < self._no_waits_until:
                    break
                if stage == Stage.BUILDING and not scope.patient:
                    raise Taken
                self._announce(key, holder)
                previous, holder = holder, self._outwait(name, me, holder, scope.budget.start(wait))
                if holder == previous:
                    # Whatever holds that process up would hold up its next piece of work too.
                    self._no_waits_until = time.monotonic() + wait
                    warn_once("waited", f"stopped waiting for {holder}, and compiles it too.")
                    return
                if holder != me and look_again():
                    return
            if holder == me:
                held = self._hold(scope, name, me, stage)
                if (costly or not was_free) and look_again():
                    scope.taken.remove(held)
                    self._end(held)

    def holds_any(self) -> bool:
        return bool(self._working_on)

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def has_stalled(self) -> bool:
        is_building = any(held.stage == Stage.BUILDING for held in list(self._working_on))
        return not is_building and time.monotonic() - self._last_progress > STALLED_TUNING_SECONDS

    def release_all(self) -> None:
        """For a compile that turns out to need the processes that wait for it."""
        for held in list(self._working_on):
            self._end(held)

    def _scope_for(self, stage: int) -> _Scope | None:
        """None if no lease of this stage may be taken now."""
        settings, scope = self._cache.settings, _scope.get()
        if scope is None or settings.read_only or not settings.wait:
            return None
        # Threads build and tune side by side, and only a graph's work moves between them.
        ours = scope.held()
        is_past = any(
            held.stage >= stage and (held.stage <= Stage.COMPILING or held in ours)
            for held in list(self._working_on)
        )
        return None if is_past else scope

    def _new_holder(self) -> str:
        return f"{self._name}.{next(self._numbers)}"

    def _hold(self, scope: _Scope, name: str, me: str, stage: int) -> _Held:
        held = _Held(self._cache, name, me, stage)
        self.note_progress()
        scope.taken.append(held)
        self._working_on.append(held)
        return held

    def _outwait(self, name: str, me: str, holder: str, give_up: float) -> str:
        """Whose the lease is once it has left `holder`, or when the time is up."""
        pause, current = _FIRST_POLL_SECONDS, holder
        while current == holder and (left := give_up - time.monotonic()) > 0:
            time.sleep(min(left, pause * random.uniform(0.5, 1)))
            pause = min(1.5 * pause, _SLOWEST_POLL_SECONDS)
            self.note_progress()
            current = _ask(self._cache, name, me, polling=True)
        return current

    def _announce(self, key: Key, holder: str) -> None:
        warn_once(
            "waiting",
            f"waiting for {holder[:100]}, which is at work on {key.name} (at most "
            f"{self._cache.settings.wait:g} s a graph; CACHEKIT_WAIT=0 turns waiting off).",
        )

    def _end(self, held: _Held) -> None:
        with contextlib.suppress(ValueError):  # In a forked child, the lease is the parent's.
            self._working_on.remove(held)
            self.note_progress()
            held.release()


def _ask(cache: Cache, name: str, me: str, *, polling: bool) -> str:
    return cache.remote.ask(lambda store: store.lease(name, me, LEASE_SECONDS), charged=not polling)
