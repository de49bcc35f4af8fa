"""A writer runs each program. A reader in another folder runs it as it was, and then edited."""

import os

import pytest

from tests.playing import before_and_after, was_served
from tests.traces import generated_edits, stack_programs, trace_programs, unguarded

SEEDS = range(int(os.environ.get("TRACE_PROGRAMS", len(generated_edits.HIDING_PLACES))))


def assert_each_edit_counts(results):
    """Without these two, agreeing with eager would prove nothing."""
    assert [name for name, (before, _) in results.items() if not was_served(before)] == []
    assert [name for name, (old, new) in results.items() if old["eager"] == new["eager"]] == []


@pytest.mark.parametrize("half", [0, 1])
def test_an_edit_that_changes_the_result_is_never_served_stale(machine, half):
    assert_each_edit_counts(
        before_and_after(machine, dict(list(trace_programs.CHANGE_THE_RESULT.items())[half::2]))
    )


def test_what_real_stacks_do_is_served_and_never_stale(machine):
    assert_each_edit_counts(before_and_after(machine, stack_programs.PROGRAMS))


def test_what_dynamo_leaves_unguarded_is_seen_or_refused(machine):
    results = before_and_after(machine, unguarded.PROGRAMS)
    assert [name for name, (old, new) in results.items() if old["eager"] == new["eager"]] == []
    assert sum(was_served(old) for old, _ in results.values()) > 0.75 * len(results)


def test_generated_programs_are_never_served_stale(machine):
    assert_each_edit_counts(
        before_and_after(machine, {f"seed {n}": generated_edits.program(n) for n in SEEDS})
    )


def test_settings_miss_harmless_edits_hit_and_refusals_have_names(machine):
    refused = {name: source for name, (_, source) in trace_programs.REFUSED.items()}
    results = before_and_after(
        machine, trace_programs.CHANGE_THE_COMPILE | trace_programs.STILL_HIT | refused
    )
    served = {name: tuple(map(was_served, pair)) for name, pair in results.items()}
    assert served == {
        **dict.fromkeys(trace_programs.CHANGE_THE_COMPILE, (True, False)),
        **dict.fromkeys(trace_programs.STILL_HIT, (True, True)),
        **dict.fromkeys(refused, (False, False)),
    }
    for name, (reasons, _) in trace_programs.REFUSED.items():
        (reason,) = results[name][0]["trace"]["skip_reasons"].keys() - {"read_only"}
        assert reason in reasons.split("|"), name


def test_what_dynamo_reads_without_a_guard_is_checked(machine):
    assert_each_edit_counts(before_and_after(machine, unguarded.CHECKED))
