"""One compile for a fleet: the first process to miss takes a lease, and the others wait for it.

A lease ends with the call that took it, or as soon as its holder makes no progress: it may be
blocked on the very process that waits for it. A thread waits only while it holds no lease of the
same or a later stage, so leases form no circle. And every wait is bounded.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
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

from cachekit.api.kind import Kind, Stage
from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.engine.progress import Progress
from cachekit.errors import StoreError
from cachekit.format.key import Key, escape
from cachekit.reporting.phases import Phases
from cachekit.storage.tiers import Tiers
from cachekit.storage.writer import MetadataWrite
from cachekit.util.messages import warn_once

LEASE_SECONDS = 8.0  # How long a dead holder is waited for. It is renewed four times as often.
LONGEST_HOLD_SECONDS = 1800.0
_NEARBY_SECONDS = 0.005
_FIRST_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.05, 1.0


class LeaseBusy(BaseException):
    """Another process holds the lease. It is no `Exception`, so compilers do not catch it."""


class _Held:
    """A lease that this process holds. A thread renews it until it is released."""

    def __init__(
        self, manager: LeaseManager, name: str, holder: str, stage: int, thread: threading.Thread
    ) -> None:
        self.stage, self.thread = stage, thread
        self.longest = LONGEST_HOLD_SECONDS
        self._manager, self._name, self._holder = manager, name, holder
        self._pid = os.getpid()
        self._ended = threading.Event()
        self._busy = threading.Lock()  # A renewal must not come after the release.
        threading.Thread(target=self._renew, name="cachekit-lease", daemon=True).start()

    def release(self) -> None:
        """The release joins the writer's queue, so it follows the uploads that others wait for."""
        # A forked child unwinds through its parent's scopes, whose leases are still in use.
        if os.getpid() != self._pid or not self._manager.forget(self):
            return

        def write(store: Store) -> None:
            with self._busy:
                self._ended.set()
            store.release(self._name, self._holder)

        self._manager.tiers.submit(MetadataWrite(write, frees_space=True, on_done=self._ended.set))

    def _renew(self) -> None:
        manager = self._manager
        taken = renewed = time.monotonic()
        while not self._ended.wait(min(LEASE_SECONDS / 4, manager.progress.pause)):
            manager.release_if_stalled()
            if (now := time.monotonic()) - taken > self.longest:
                return
            if now - renewed < LEASE_SECONDS / 4:
                continue
            renewed = now
            with self._busy, contextlib.suppress(StoreError):
                if self._ended.is_set():
                    return
                if manager.request(self._name, self._holder, polling=True) != self._holder:
                    return


@dataclass
class WaitBudget:
    """The deadline that all the waits of one graph share. It is set by the first of them."""

    # This is a `time.monotonic` value, which all processes of a machine share.
    give_up: float | None = None

    def start(self, seconds: float) -> float:
        if self.give_up is None:
            self.give_up = time.monotonic() + seconds
        return self.give_up


@dataclass
class _Scope:
    """One `with leases.scope()` block, and the leases taken inside it."""

    outer: _Scope | None
    budget: WaitBudget
    blocking: bool
    taken: list[_Held] = field(default_factory=list)
    thread: threading.Thread = field(default_factory=threading.current_thread)

    def held(self) -> list[_Held]:
        return self.taken + (self.outer.held() if self.outer else [])


_scope: ContextVar[_Scope | None] = ContextVar("cachekit_lease_scope", default=None)


def current_budget() -> WaitBudget:
    scope = _scope.get()
    return scope.budget if scope else WaitBudget()


class LeaseManager:
    """Implements `cachekit.Leases`, which describes the public methods."""

    def __init__(self, tiers: Tiers, settings: Settings, phases: Phases) -> None:
        self.tiers, self._settings, self._phases = tiers, settings, phases
        self._name = f"{escape(socket.gethostname())[:64]}:{os.getpid()}:{uuid.uuid4().hex[:6]}"
        self._numbers = itertools.count()
        # The leases of all threads are listed together, since autograd compiles a backward on
        # another thread.
        self._held: list[_Held] = []
        self.progress = Progress()
        tiers.on_relayed = self.heartbeat  # A compile worker renews its lease, or is waiting.
        self.missed_last: dict[str, bool] = {}  # This says whether each kind's last lookup missed.
        self._no_waits_until = 0.0

    @contextlib.contextmanager
    def scope(self, *, budget: WaitBudget | None = None, blocking: bool = True) -> Iterator[None]:
        """A scope that is given a `budget` ignores those around it, as a worker's job must."""
        outer = None if budget else _scope.get()
        scope = _Scope(
            outer, budget or current_budget(), blocking and (not outer or outer.blocking)
        )
        # Every compile, build and benchmark runs in a scope.
        with self._phases.of("compiling"):
            reset = _scope.set(scope)
            try:
                yield
            finally:
                _scope.reset(reset)
                for held in scope.taken:
                    held.release()

    def try_acquire(self, key: Key, *, stage: int) -> None:
        if (scope := self._scope_for(stage)) is not None:
            name, me = key.hint("lease"), self._new_holder()
            with contextlib.suppress(StoreError):  # It has been reported.
                if self.request(name, me, polling=False) == me:
                    self._hold(scope, name, me, stage)

    def find_or_acquire(
        self, kind: Kind, key: Key, look: Callable[[], object], is_reachable: Callable[[], bool]
    ) -> None:
        stage, may_wait, is_long = kind.stage, functools.cache(kind.may_wait), kind.may_take_hours
        if stage is None or (scope := self._scope_for(stage)) is None:
            look()
            return
        # One miss is mostly followed by more, so the lease is then requested along with the lookup,
        # which saves a round trip.
        if (self._held or self.missed_last.get(kind.name)) and may_wait():
            found = self._look_and_acquire(scope, key, stage, look)
        else:
            found = look()
        if not found and is_reachable() and may_wait():
            # Where the entry may come long after its lease, waiting for a second holder would not
            # help.
            holders = 1 if kind.is_stored_late else 2
            self.wait_or_acquire(
                key, look, stage=stage, holders=holders, costly=holders > 1, is_long=is_long
            )
        for held in scope.held() if is_long and not found else ():
            held.longest = max(held.longest, self._settings.wait_for_long_builds)

    def _look_and_acquire(
        self, scope: _Scope, key: Key, stage: Stage, look: Callable[[], object]
    ) -> object:
        """Ask for the lease during the look, so that a lone job waits for one round trip, not two.

        A holder's release follows its upload by several round trips. Where the store is near, or
        our two requests were far apart, both may have fallen between them, and we look once more.
        """
        acquire = functools.partial(self.try_acquire, key, stage=stage)
        run = contextvars.copy_context().run
        asking, before = threading.Thread(target=run, args=[acquire], daemon=True), len(scope.taken)
        asking.start()
        started = time.monotonic()
        try:
            found = look()
            round_trip = time.monotonic() - started
        finally:
            asking.join()
        if round_trip < _NEARBY_SECONDS or time.monotonic() - started > 2 * round_trip:
            found = found or look()
        while found and scope.taken[before:]:
            scope.taken.pop().release()
        return found

    def wait_or_acquire(
        self,
        key: Key,
        look_again: Callable[[], object],
        *,
        stage: int,
        holders: int,
        costly: bool = True,
        is_long: bool = False,
    ) -> None:
        if (scope := self._scope_for(stage)) is None:
            return
        name, me = key.hint("lease"), self._new_holder()
        wait = self._settings.wait_for_long_builds if is_long else self._settings.wait
        budget = WaitBudget() if is_long else scope.budget
        with contextlib.suppress(StoreError):  # It has been reported, and we compile.
            holder = self.request(name, me, polling=False)
            was_free = holder == me
            for _ in range(holders):
                # An earlier lease of this process is only waiting for its uploads, so it is not
                # waited for.
                if holder.startswith(self._name) or time.monotonic() < self._no_waits_until:
                    break
                if stage == Stage.BUILDING and not scope.blocking:
                    raise LeaseBusy
                self._announce(key, holder, wait)
                previous, holder = (
                    holder,
                    self._wait_for_release(name, me, holder, budget.start(wait)),
                )
                if holder == previous:
                    # Whatever holds that process up would hold up its next piece of work too.
                    self._no_waits_until = time.monotonic() + wait
                    warn_once("waited", f"timed out waiting for {holder[:100]}; compiling locally.")
                    return
                if holder != me and look_again():
                    return
            if holder == me:
                held = self._hold(scope, name, me, stage)
                if (costly or not was_free) and look_again():
                    scope.taken.remove(held)
                    held.release()

    def holds_any(self) -> bool:
        return bool(self._held)

    def heartbeat(self) -> None:
        self.progress.note()

    def release_if_stalled(self) -> None:
        threads = [held.thread for held in list(self._held)]
        if threads and self.progress.has_stalled(threads):
            self.release_all()

    def release_all(self) -> None:
        for held in list(self._held):
            held.release()

    def _scope_for(self, stage: int) -> _Scope | None:
        """Return the current scope, or None if no lease of this stage may be taken now."""
        settings, scope = self._settings, _scope.get()
        if scope is None or settings.read_only or not settings.wait:
            return None
        # Waiting only for a later stage than any that is held rules out deadlocks. A graph's lease
        # counts for all threads, and that of a build or a tuning only for its own.
        ours = scope.held()
        holds_this_stage_or_a_later = any(
            held.stage >= stage and (held.stage <= Stage.COMPILING or held in ours)
            for held in list(self._held)
        )
        return None if holds_this_stage_or_a_later else scope

    def _new_holder(self) -> str:
        return f"{self._name}.{next(self._numbers)}"

    def _hold(self, scope: _Scope, name: str, me: str, stage: int) -> _Held:
        if not self._held:
            self.progress.begin()
        self.heartbeat()
        held = _Held(self, name, me, stage, scope.thread)
        scope.taken.append(held)
        self._held.append(held)
        return held

    def _wait_for_release(self, name: str, me: str, holder: str, give_up: float) -> str:
        """Poll until `holder` has lost the lease or the time is up, and return its holder."""
        pause, current = _FIRST_POLL_SECONDS, holder
        while current == holder and (left := give_up - time.monotonic()) > 0:
            with self._phases.of("waiting"):
                time.sleep(min(left, pause * random.uniform(0.5, 1)))
            pause = min(1.5 * pause, _SLOWEST_POLL_SECONDS)
            self.heartbeat()
            current = self.request(name, me, polling=True)
        return current

    def _announce(self, key: Key, holder: str, wait: float) -> None:
        warn_once(
            "waiting",
            f"waiting for {holder[:100]}, which is compiling {key.name} (at most "
            f"{wait:g} s for each graph or build; CACHEKIT_WAIT=0 turns waiting off).",
        )

    def request(self, name: str, me: str, *, polling: bool) -> str:
        """Ask the store for a lease or its renewal, and return who holds it."""
        return self.tiers.remote.write_and_wait(
            lambda store: store.lease(name, me, LEASE_SECONDS), charged=not polling
        )

    def forget(self, held: _Held) -> bool:
        """Return False if the lease had already ended."""
        try:
            self._held.remove(held)
        except ValueError:
            return False
        self.heartbeat()
        return True
