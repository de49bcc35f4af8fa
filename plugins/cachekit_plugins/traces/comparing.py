"""Compares a trace that would have been served with a new one, for `check` and for the audit."""

from cachekit import Cache, Key
from cachekit_plugins.common import auditing
from cachekit_plugins.layers.graphs import audit_text
from cachekit_plugins.traces.skips import UncacheableTrace
from cachekit_plugins.traces.trace import COMPARED, GRAPH_TEXT, SHAPE_GUARDS, Trace


def _differing(stored: Trace, fresh: Trace) -> list[str]:
    return [part for part in COMPARED if stored.outcome[part] != fresh.outcome[part]]


def check(cache: Cache, name: str, stored: Trace, fresh: Trace | UncacheableTrace) -> None:
    if isinstance(fresh, UncacheableTrace):
        what = f"a new trace, which is refused ({fresh})"
    elif parts := _differing(stored, fresh):
        what = f"a new trace in its {' and '.join(parts)}"
    else:
        return
    text = f"the stored trace of {name} would have been served, but differs from {what}."
    cache.report_fault(f"check {name}", "trace", text, reason="differs")


def run_audit(cache: Cache, key: Key, stored: Trace, fresh: Trace | UncacheableTrace) -> None:
    if difference := _first_differences(stored, fresh):
        cache.withdraw(key)
        auditing.report(cache, "trace", key.name, difference)
    else:
        cache.touch(key)


def _first_differences(stored: Trace, fresh: Trace | UncacheableTrace) -> str | None:
    if isinstance(fresh, UncacheableTrace):
        return f"stored: a trace; compiled now: a refusal ({fresh})"
    parts = _differing(stored, fresh)
    # Inductor adds guards by the sizes that it saw first, and those may be others here.
    if stored.outcome[SHAPE_GUARDS] != fresh.outcome[SHAPE_GUARDS]:
        parts = [part for part in parts if part != "guards"]
    if not parts:
        return None

    def lines(trace: Trace) -> list[str]:
        digests = [f"its {part} {trace.outcome[part][:16]}" for part in parts]
        return [*audit_text.lines_of(trace.outcome[GRAPH_TEXT]), *digests]

    return audit_text.first_differences(lines(stored), lines(fresh))
