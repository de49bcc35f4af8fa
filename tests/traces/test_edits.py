"""A writer runs each program. A reader in another folder runs it as it was, and then edited.

Each program is a test of its own, so `-k` selects one by its name.
"""

import os

import pytest

from tests.helpers import TORCH
from tests.traces import (
    generated_edits,
    stack_programs,
    trace_programs,
    unguarded,
    wrapped_programs,
)
from tests.write_and_read import was_served

SEEDS = range(int(os.environ.get("TRACE_PROGRAMS", len(generated_edits.HIDING_PLACES))))
# Before torch 2.14, torch breaks the graph at these, makes no key for it, or differs from eager.
NOT_TRACED_AT_FIRST = (
    *("unbound tensor method in a field", "hash", "hash under another name"),
    *("shuffle", "generator from outside", "a hash deep in a list", "a hash in a slice"),
    *("a date as the key of a new dict", "the truth of a native object", "one nan or two"),
    "two functions of numpy with one name",
    "a set of an enum's members",  # torch 2.12 guards the set's order, which is each process's own.
)


def each(*groups):
    programs = [item for group in groups for item in group.items()]
    programs = [it for it in programs if not (TORCH < (2, 14) and it[0] in NOT_TRACED_AT_FIRST)]
    return pytest.mark.parametrize(("name", "program"), programs, ids=[n for n, _ in programs])


@each(
    trace_programs.CHANGE_THE_RESULT,
    stack_programs.PROGRAMS,
    unguarded.CHECKED,
    wrapped_programs.PROGRAMS,
    wrapped_programs.IDIOMS,
    {f"seed {n}": generated_edits.program(n) for n in SEEDS},
)
def test_it_is_served_until_an_edit_changes_its_result(players, name, program):
    old, new = players.before_and_after(name, program)
    # Without these two, agreeing with eager would prove nothing.
    assert was_served(old), old["said"]
    assert old["eager"] != new["eager"] and not was_served(new)


@each(unguarded.PROGRAMS)
def test_it_is_served_or_refused_and_never_stale(players, name, program):
    old, new = players.before_and_after(name, program)
    assert old["eager"] != new["eager"]
    assert was_served(old) or old["trace"]["skip_reasons"].keys() - {"read_only"}, old["said"]


@each(trace_programs.CHANGE_THE_COMPILE)
def test_a_setting_misses(players, name, program):
    assert list(map(was_served, players.before_and_after(name, program))) == [True, False]


@each(trace_programs.STILL_HIT)
def test_a_harmless_edit_hits(players, name, program):
    old, new = players.before_and_after(name, program)
    assert was_served(old) and was_served(new), new["said"]


@each(trace_programs.REFUSED)
def test_a_refusal_has_its_name(players, name, program):
    reason, source = program
    old, new = players.before_and_after(name, source)
    assert not was_served(old) and not was_served(new)
    assert old["trace"]["skip_reasons"].keys() - {"read_only"} == {reason}


@each(wrapped_programs.REFUSED)
def test_a_refusal_names_the_line_and_what_to_change(players, name, program):
    reason, line, source = program
    old, _ = players.before_and_after(name, source)
    assert old["trace"]["skip_reasons"].keys() - {"read_only"} == {reason}
    _, _, rest = old["said"].partition(f"program.py, line {old['first_line'] + line - 1}: ")
    assert ". " in rest.partition("\n")[0], old["said"]
