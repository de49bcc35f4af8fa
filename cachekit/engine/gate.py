"""`CACHEKIT_REQUIRE_WARM`: fails a job that is about to do work which a hit would spare."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from cachekit.format.key import Key
from cachekit.reporting.explanation import MissRecord
from cachekit.reporting.reporter import NotWarm
from cachekit.util.reasons import Miss

if TYPE_CHECKING:
    from cachekit.engine.session import Session


def fail(session: Session, key: Key, inputs: Mapping[str, str], note: str) -> None:
    """Raise `NotWarm`, with the causes of the miss under `key`."""
    counted, outage = session.reporter.run.miss_of(str(key)), session.tiers.outage
    reason = (
        counted.reason if counted else (Miss.STORE_UNAVAILABLE if outage else Miss.ABSENT).value
    )
    detail = counted.detail if counted else str(outage or "")
    miss = MissRecord(str(key), key.name, key.family, reason, detail, {**key.facts, **inputs})
    causes = session.stats_publisher.causes_in_a_line(miss)
    text = f"CACHEKIT_REQUIRE_WARM is set, and {key.name} ({key.kind}) missed: {causes}.{note}"
    session.reporter.gate_failures.append(text)
    raise NotWarm(text)
