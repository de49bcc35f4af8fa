"""A writer runs each program. A reader in another folder runs it as it was, and then edited."""

import os

import pytest

from tests.traces import generated, programs, unguarded
from tests.traces.playing import play, version, was_served

SEEDS = range(int(os.environ.get("TRACE_PROGRAMS", len(generated.HIDING_PLACES))))


@pytest.fixture
def before_and_after(machine):
    """The reader's two results for each program. Fails if any run differs from eager."""

    def run(sources):
        before, after = (
            [(name, version(source, side)) for name, source in sources.items()] for side in (0, 1)
        )
        writer = play(machine, before)
        reader = play(machine, before + after, CACHEKIT_MODE="read-only", CACHEKIT_EXPLAIN=1)
        print(reader.stderr)
        results = writer.report["results"] + reader.report["results"]
        names = [*sources] * 3
        assert [
            n for n, one in zip(names, results, strict=True) if one["got"] != one["eager"]
        ] == []
        assert [n for n, one in zip(names, results, strict=True) if one["faults"]] == []
        count = len(sources)
        return dict(
            zip(sources, zip(results[count:], results[2 * count :], strict=False), strict=True)
        )

    return run


def assert_each_edit_counts(results):
    """Without these two, agreeing with eager would prove nothing."""
    assert [name for name, (before, _) in results.items() if not was_served(before)] == []
    assert [name for name, (old, new) in results.items() if old["eager"] == new["eager"]] == []


@pytest.mark.parametrize("half", [0, 1])
def test_an_edit_that_changes_the_result_is_never_served_stale(before_and_after, half):
    assert_each_edit_counts(
        before_and_after(dict(list(programs.CHANGE_THE_RESULT.items())[half::2]))
    )


def test_what_dynamo_leaves_unguarded_is_seen_or_refused(before_and_after):
    results = before_and_after(unguarded.PROGRAMS)
    assert [name for name, (old, new) in results.items() if old["eager"] == new["eager"]] == []
    assert sum(was_served(old) for old, _ in results.values()) > 0.75 * len(results)


def test_generated_programs_are_never_served_stale(before_and_after):
    assert_each_edit_counts(before_and_after({f"seed {n}": generated.program(n) for n in SEEDS}))


def test_settings_miss_harmless_edits_hit_and_refusals_have_names(before_and_after):
    refused = {name: source for name, (_, source) in programs.REFUSED.items()}
    results = before_and_after(programs.CHANGE_THE_COMPILE | programs.STILL_HIT | refused)
    served = {name: tuple(map(was_served, pair)) for name, pair in results.items()}
    assert served == {
        **dict.fromkeys(programs.CHANGE_THE_COMPILE, (True, False)),
        **dict.fromkeys(programs.STILL_HIT, (True, True)),
        **dict.fromkeys(refused, (False, False)),
    }
    for name, (reasons, _) in programs.REFUSED.items():
        (reason,) = results[name][0]["trace"]["skip_reasons"].keys() - {"read_only"}
        assert reason in reasons.split("|"), name
