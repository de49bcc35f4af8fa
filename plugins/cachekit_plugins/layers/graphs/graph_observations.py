"""Watches the foreign code that runs between a graph's miss and its save."""

import atexit
import contextlib
import functools
import os
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Event, Lookup, Miss, Patches, Seams
from cachekit_plugins.fingerprints import inventory
from cachekit_plugins.fingerprints.observation import UNACCOUNTED, Conditions, Observation
from cachekit_plugins.layers.graphs import graph_keys
from cachekit_plugins.layers.graphs.graph_keys import GraphRecord
from cachekit_plugins.layers.safety import foreign_code

PATCHES = Patches()


class _Unsaved(dict[int, tuple[GraphRecord, int]]):
    """The graphs that wait for their first backward, each with the id of its process."""


def begin(cache: Cache, kind: str, record: GraphRecord, lookup: Lookup) -> None:
    """Call this inside a lookup that has missed."""
    if record.inventory is None:
        return
    record.observation = observation = Observation(record.inventory())
    record.inventory = None
    # If the compile runs what cannot be accounted for, no entry could have served it.
    if lookup.reason and lookup.reason.is_bypass:
        record.is_bypassed = True
    elif not cache.settings.require_warm and (kind == "aot" or not observation.is_empty):
        record.count_miss = lookup.defer_miss()
    is_absent = kind == "aot" and lookup.reason is Miss.ABSENT
    then = functools.partial(_after_its_stage, cache, kind, record, is_absent=is_absent)
    foreign_code.observe(observation, then)


def _after_its_stage(cache: Cache, kind: str, record: GraphRecord, *, is_absent: bool) -> None:
    """An entry that torch never saves is absent in every run, and that is no first compile."""
    count_miss = record.count_miss if is_absent else None
    record.count_miss = None if is_absent else record.count_miss
    _count(cache, kind, record)
    if count_miss is None or record.unaccounted:
        return
    if record.may_have_a_backward:
        record.count_miss = count_miss
        cache.state(_Unsaved)[id(record)] = (record, os.getpid())
    else:
        _count_bypass(cache, kind, record, Miss.UNCACHEABLE, "it has saved no entry for it")


def finish(cache: Cache, kind: str, record: GraphRecord) -> Conditions:
    """Return the conditions of the graph that is about to be saved."""
    if record.observation is None:
        return {UNACCOUNTED: "its compile was not watched"}
    cache.state(_Unsaved).pop(id(record), None)
    conditions = _count(cache, kind, record)
    record.observation.stop()
    if record.gpu is not None and record.observation.what_ran:
        record.means_the_current_gpu = True
        record.asks_for_its_gpu = record.observation.may_have_asked_for_the_gpu()
    record.observation = None
    return conditions


def count_unaccounted(cache: Cache, kind: str, record: GraphRecord) -> None:
    _count_bypass(cache, kind, record, Miss.UNACCOUNTED_CODE, record.unaccounted)


def _count_bypass(cache: Cache, kind: str, record: GraphRecord, why: Miss, detail: str) -> None:
    cache.emit(Event("miss", kind, "", record.name, why.value, detail), explain=True)


def attach(cache: Cache, _: ModuleType, seams: Seams) -> None:
    unsaved = cache.state(_Unsaved)

    def count_unsaved() -> None:
        atexit.unregister(count_unsaved)
        while unsaved:
            record, pid = unsaved.popitem()[1]
            if pid == os.getpid():  # A fork leaves this to its parent.
                advice = "use torch.no_grad() where no gradient is needed"
                _count_bypass(cache, "aot", record, Miss.NO_BACKWARD, advice)

    atexit.register(count_unsaved)
    seams.on_undo(count_unsaved)


def _count(cache: Cache, kind: str, record: GraphRecord) -> Conditions:
    conditions = record.observation.conditions() if record.observation else {}
    count_miss, record.count_miss = record.count_miss, None
    if (why := conditions.get(UNACCOUNTED)) and not record.unaccounted:
        record.unaccounted = why
        if not record.is_bypassed:
            count_unaccounted(cache, kind, record)
    elif count_miss:
        count_miss()
    return conditions


@contextlib.contextmanager
def _resumed(cache: Cache, aot_config: Any, scope: Any) -> Iterator[None]:
    """A backward is mostly compiled at its first call, and belongs to its forward's entry."""
    with foreign_code.stage(), scope:
        info = aot_config.cache_info
        record = info and graph_keys.record_of(cache, info.cache_key)
        if record and (observation := record.observation) and not observation.is_watching:
            with cache.suppress_errors("aot", "watch the compile of a backward"):
                if not observation.inventory.has_the_patches_of(inventory.of_process()):
                    observation.refuse("torch was patched between its forward and its backward")
                foreign_code.observe(observation)
        yield


@PATCHES.wrap("torch._functorch._aot_autograd.logging_utils:track_graph_compiling")
def _track_graph_compiling(cache: Cache, original: Any, aot_config: Any, graph_name: str) -> Any:
    """Watches the foreign code of a backward that is compiled after its forward."""
    scope = original(aot_config, graph_name)
    return _resumed(cache, aot_config, scope) if graph_name == "backward" else scope
