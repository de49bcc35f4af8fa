"""Turns what happens in the cache into events, warnings and the errors of strict mode."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator

from cachekit.api.events import Event
from cachekit.config.settings import Settings
from cachekit.errors import CachekitError, EntryError, Refused, StoreError
from cachekit.format.key import Key
from cachekit.patching.seams import PassThrough
from cachekit.reporting import event_log
from cachekit.reporting.counters import Counters
from cachekit.reporting.run_log import RunLog
from cachekit.util.messages import error_text, redact_url, warn_once
from cachekit.util.reasons import BYPASSES, Miss, Skip


class NotWarm(PassThrough):
    """The job would have to compile, build or benchmark, and `CACHEKIT_REQUIRE_WARM` is set."""


class Reporter:
    """Every event goes through here, to the counters, the log and the observers."""

    def __init__(
        self, settings: Settings, counters: Counters, observe: Callable[[Event], None]
    ) -> None:
        self._settings = settings
        self.observers = [observe]
        self.counters = counters
        self.run = RunLog()

    def emit(self, event: Event) -> None:
        if event.type == "miss" and event.reason in BYPASSES:
            event = dataclasses.replace(event, type="bypass")
        self.counters.count(event)
        self.run.count(event)
        if self._settings.log:
            event_log.write(self._settings.log, event)
        for observe in self.observers:
            observe(event)

    def add_seconds_saved(self, seconds: float) -> None:
        self.counters.add_seconds_saved(seconds)
        self.run.counters.add_seconds_saved(seconds)

    def credit_once(self, work: str, seconds: float) -> None:
        """Count as saved a piece of work that is in no graph's compile time, once for a process."""
        self.add_seconds_saved(self.run.credit(work, seconds))

    def skip(self, key: Key, reason: Skip, detail: str = "") -> None:
        self.emit(Event("skip", key.kind, str(key), key.name, reason.value, detail))

    def fault(self, topic: str, kind: str, text: str, reason: str = "error") -> None:
        self.emit(Event("fault", kind, reason=reason, detail=text))
        if self._settings.strict:
            raise CachekitError(text)
        warn_once(topic, text)

    @contextlib.contextmanager
    def suppress_errors(self, kind: str, task: str) -> Iterator[None]:
        try:
            yield
        except NotWarm:
            raise
        except Exception as error:  # noqa: BLE001 - optional work must not fail the job
            self.fault(f"{kind} {task}", kind, f"could not {task}: {error_text(error)}.")

    def missing_facts(self, kind: str, error: Exception) -> None:
        if isinstance(error, Refused):  # A refusal is expected, so it is not counted as a fault.
            warn_once("facts", f"{error}, so code that depends on it is not cached.")
        else:
            cause = f"cannot tell what {kind} artifacts depend on ({error_text(error)})"
            self.fault("facts", kind, f"{cause}, so they are not cached.")

    def bad_entry(
        self, kind: str, key: Key | None, reason: Miss, detail: str
    ) -> CachekitError | None:
        """Report an entry that cannot be used, and return the error to raise in strict mode."""
        if isinstance(being_handled := sys.exc_info()[1], NotWarm):
            return being_handled  # The entry is sound, but a binary that it needs has missed.
        text = f"ignored the entry {key} ({reason.value}): {detail}."
        self.emit(Event("fault", kind, str(key), reason=reason.value, detail=detail))
        if self._settings.strict:
            return CachekitError(text)
        repairer = "a read-write job" if self._settings.read_only else "this job"
        warn_once("entry", f"{text} It is compiled again, and {repairer} replaces it.")
        return None

    def not_saved(self, key: Key, error: Exception) -> None:
        what = f"did not store the {key.kind} entry {key.name}"
        if isinstance(error, EntryError) and error.reason is Miss.TOO_LARGE:
            self.skip(key, Skip.TOO_LARGE, str(error))
            warn_once("size", f"{what}: {error}. Raise CACHEKIT_MAX_ENTRY_SIZE to store it.")
        elif isinstance(error, Refused):
            self.skip(key, Skip.REFUSED, str(error))
            warn_once("refused", f"{what}: {error}.")
        else:
            self.skip(key, Skip.REFUSED, error_text(error))
            self.fault("refused", key.kind, f"{what}: {error_text(error)}.")

    def store_fault(self, fault: StoreError) -> None:
        """It never raises, since it may run on a background thread. See `strict_error`."""
        self.emit(Event("fault", reason=Miss.STORE_UNAVAILABLE.value, detail=str(fault)))
        effect = "It is still read." if fault.writes_only else "The job goes on without it."
        effect = "The rest of it is still used." if fault.some_keys else effect
        topic = f"store {redact_url(self._settings.url)} {fault.writes_only}"
        warn_once(topic, self._warning_for(fault) + ("" if self._settings.strict else f" {effect}"))

    def strict_error(self, fault: StoreError) -> CachekitError | None:
        """The error that the compiling thread must raise for this fault, if any."""
        return CachekitError(self._warning_for(fault)) if self._settings.strict else None

    def _warning_for(self, fault: StoreError) -> str:
        verb = "write to" if fault.writes_only else "use"
        remedy = f" {fault.remedy}." if fault.remedy else ""
        return f"cannot {verb} {redact_url(self._settings.url)}: {str(fault).rstrip('.')}.{remedy}"
