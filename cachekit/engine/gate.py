"""`CACHEKIT_REQUIRE_WARM`: fails a job that is about to compile, build or time anything."""

import contextlib
from collections.abc import Callable, Iterator

from cachekit.api.events import Event
from cachekit.config.settings import Settings
from cachekit.engine.stats_publisher import StatsPublisher
from cachekit.reporting.explanation import MissRecord
from cachekit.reporting.reporter import NotWarm, Reporter
from cachekit.util.reasons import FOUND_LATE, Miss


class WarmGate:
    """Implements `cachekit.Gate`. It learns the reason for a piece of work from the events."""

    def __init__(
        self,
        settings: Settings,
        reporter: Reporter,
        stats_publisher: StatsPublisher,
        heartbeat: Callable[[], None],
    ) -> None:
        self._settings, self._run = settings, reporter.run
        self._stats_publisher, self._heartbeat = stats_publisher, heartbeat
        # This has the latest miss of each kind, until its work begins.
        self._misses: dict[str, Event] = {}
        self._admitted: set[str] = set()  # Work of these kinds has been let through.
        # This has a failure of each kind that is withdrawn if the work ends with a tolerated
        # reason.
        self._on_probation: dict[str, str] = {}
        reporter.observers.append(self._observe)

    def begin_work(self, name: str, *kinds: str, otherwise: Miss | None = None) -> None:
        self._heartbeat()
        self._run.phases.note_miss()
        if not self._settings.require_warm:
            return
        missed = [self._misses.pop(kind) for kind in kinds if kind in self._misses]
        if not missed and otherwise is None and not self._admitted.isdisjoint(kinds):
            return  # This is a further step of work that was let through.
        unknown = Event("miss", kinds[0], reason=(otherwise or Miss.NO_LAYER).value)
        event, tolerated = next(iter(missed), unknown), set(self._settings.tolerate)
        if event.reason not in tolerated:
            self._run.gate_failures.append(failure := self._failure_text(name, event))
            if event.reason not in (Miss.ABSENT, Miss.GUARD_FAILED) or not tolerated & FOUND_LATE:
                raise NotWarm(failure)
            self._on_probation[event.kind] = failure
        self._admitted.add(event.kind)

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        failures = self._run.gate_failures
        before = len(failures)
        try:
            yield
        finally:
            if failures[before:]:
                raise NotWarm(failures[before]) from None

    def _observe(self, event: Event) -> None:
        is_excuse = event.reason in FOUND_LATE and event.reason in self._settings.tolerate
        if is_excuse and event.kind in self._on_probation:
            self._run.gate_failures.remove(self._on_probation.pop(event.kind))
        elif event.type in ("miss", "bypass"):
            self._misses[event.kind] = event

    def _failure_text(self, name: str, event: Event) -> str:
        miss = self._run.miss_of(event.key) or MissRecord("", name, "", event.reason, event.detail)
        causes = self._stats_publisher.causes_in_a_line(miss)
        what = f"{event.name or name} ({event.kind})"
        return f"CACHEKIT_REQUIRE_WARM is set, and {what} missed: {causes} [{event.reason}]."
