"""The store that `CACHEKIT_REPORT` names, where a job that may write no entry leaves its record."""

import contextlib
import re
import time
from collections.abc import Callable
from urllib.parse import unquote

from cachekit.api.store import Store
from cachekit.config.settings import Settings
from cachekit.errors import CachekitError
from cachekit.reporting import fleet_counts, run_record
from cachekit.storage.remote import sign_in
from cachekit.util.deadline import call_within
from cachekit.util.messages import error_text, redact_url, warn_once

_PAUSE_SECONDS = 60.0


def _location(url: str) -> tuple[str, list[str]]:
    """What is left of a URL without its scheme and its credentials."""
    return re.sub(r"^[\w+]+://(.*@)?|/*(\?.*)?$", "", unquote(url)), re.findall(
        r"[?&]db=(\d+)", url
    )


class RecordStore:
    """It has no part in the job's lookups, so its faults cost one warning and one timeout."""

    def __init__(self, settings: Settings, open_store: Callable[[str], Store]) -> None:
        self._settings, self._open_store = settings, open_store
        self._slot = run_record.Slot(settings.namespace, settings.ttl)
        self._tally = fleet_counts.Tally(settings)
        self._paused_until = 0.0

    def write(self, record: run_record.Record) -> None:
        settings = self._settings
        is_written = not settings.read_only and _location(settings.report) == _location(
            settings.url
        )
        if is_written or time.monotonic() < self._paused_until:
            return
        try:
            self._connect_and_write(record)
        except Exception as error:  # noqa: BLE001 - a plugin may raise anything
            self._paused_until = time.monotonic() + _PAUSE_SECONDS
            cause = (
                str(error).rstrip(".") if isinstance(error, CachekitError) else error_text(error)
            )
            if isinstance(error, TimeoutError):
                cause = f"it did not answer within {settings.timeout:g} s"
            where = redact_url(settings.report)
            warn_once("report", f"cannot write CACHEKIT_REPORT to {where} ({cause}).")

    def _connect_and_write(self, record: run_record.Record) -> None:
        """A record is written seldom, so a large fleet holds no connection open for it."""
        store = self._open_store(self._settings.report)
        try:
            if store.sign_in_seconds:
                sign_in(store, store.sign_in_seconds)
            seconds = self._settings.timeout + store.latency_seconds
            call_within(seconds, lambda _: self._slot.write(store, record))
            call_within(seconds, lambda _: self._tally.raise_to(store, fleet_counts.of_run(record)))
        finally:
            with contextlib.suppress(Exception):
                call_within(0.05, lambda _: store.close())
