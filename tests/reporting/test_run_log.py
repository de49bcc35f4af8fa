"""Where a run's time went, and what it saved."""

import itertools

import pytest

from cachekit import Event, Miss, provisional
from cachekit.reporting import phases
from cachekit.reporting.explanation import KEY_PART, compare
from tests.helpers import counters, key_of, load, save


def test_each_moment_counts_for_one_phase(monkeypatch):
    monkeypatch.setattr(phases.time, "monotonic", itertools.count().__next__)
    clock = phases.Phases()
    with clock.of("tracing"):
        with clock.of("compiling"), clock.of("loading"), clock.of("waiting"):
            clock.note_miss()
        with clock.of("compiling"):  # Nothing misses in this one.
            pass
    assert clock.seconds() == {
        "waiting": 1,
        "fetching": 0,
        "loading": 3,
        "compiling": 2,
        "tracing": 3,
    }


def test_a_piece_of_work_is_saved_once(new_cache):
    save(new_cache(), seconds=100)
    reader = new_cache()
    for header_seconds in (10, 30, 20):
        assert load(reader)
        provisional.reporter(reader).credit_once("header", header_seconds)
    assert counters(reader)["seconds_saved"] == pytest.approx(130, abs=10)


@pytest.mark.parametrize("key_inputs", [dict, None])
def test_an_explained_miss_costs_no_more_than_the_time_since(new_cache, key_inputs):
    cache = new_cache()
    key = cache.make_key("test", "f", ["content"], {"a": "fact"})
    with cache.lookup("test") as lookup:
        lookup.key_inputs = key_inputs
        assert lookup.find(key) is None
    cache.save(key, lambda: {"file": b"code"}, 10_000)
    (miss,) = cache.session.reporter.run.costliest(5)
    assert (miss.seconds < 10_000) == bool(key_inputs)


def test_a_bypass_is_no_miss_and_a_deferred_miss_counts_only_when_called(new_cache):
    cache = new_cache()
    cache.emit(Event("miss", "aot", reason=Miss.UNCACHEABLE.value))
    with cache.lookup("test") as lookup:
        lookup.find(key_of(cache))
        count_miss = lookup.defer_miss()
    assert (counters(cache)["misses"], counters(cache)["bypass_reasons"]) == (0, {"uncacheable": 1})
    count_miss()
    assert counters(cache)["miss_reasons"] == {"absent": 1}
    assert "1 miss, 1 bypassed (1 uncacheable)" in cache.session.reporter.counters.summary()


def test_a_part_of_the_key_is_named_only_where_no_value_differs():
    old = {"threads": "1", "operators": "add sin", f"{KEY_PART}inputs": "a" * 12}
    new = {**old, f"{KEY_PART}inputs": "b" * 12}
    assert list(map(str, compare(old, new))) == ["the key's part inputs differs"]
    assert list(map(str, compare(old, new | {"operators": "add cos"}))) == ["operators: -sin +cos"]
    assert compare({"threads": "1"}, new) == []  # An entry of the first release has no parts.
