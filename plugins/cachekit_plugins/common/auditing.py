"""What all audits share: which processes take part, and how a wrong entry is reported."""

import os
import random

from cachekit import Cache


class _Draws(dict[int, float]):
    """One for each process. It is not from the job's generator, which ranks may seed alike."""


def is_drawn(cache: Cache) -> bool:
    draw = cache.state(_Draws).setdefault(os.getpid(), random.SystemRandom().random())
    return draw < cache.settings.audit


def report(cache: Cache, kind: str, name: str, difference: str) -> None:
    fate = "stays in the store, which is read-only" if cache.settings.read_only else "is withdrawn"
    text = (
        f"audit: the stored {kind} entry of {name} differs from what is compiled now. The job uses "
        f"its own compile, and the entry {fate}. First differences, {difference}"
    )
    cache.report_fault("audit", kind, text, reason="differs")
