"""Watches the foreign code that runs between a graph's miss and its save."""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from cachekit import Cache, Event, Lookup, Miss, Seams, provisional
from cachekit_plugins.fingerprints import inventory
from cachekit_plugins.fingerprints.observation import UNACCOUNTED, Conditions, Observation
from cachekit_plugins.layers.graphs import graph_keys
from cachekit_plugins.layers.graphs.graph_keys import GraphRecord
from cachekit_plugins.layers.safety import foreign_code


def begin(cache: Cache, kind: str, record: GraphRecord, lookup: Lookup) -> None:
    """Call this inside a lookup that has missed."""
    if record.inventory is None:
        return
    record.observation = observation = Observation(record.inventory())
    record.inventory = None
    # If the compile runs what cannot be accounted for, no entry could have served it.
    if lookup.reason in provisional.BYPASSES:
        record.is_bypassed = True
    elif not observation.is_empty and not cache.settings.require_warm:
        record.count_miss = provisional.defer_miss(lookup)
    foreign_code.observe(observation, then=functools.partial(_count, cache, kind, record))


def finish(cache: Cache, kind: str, record: GraphRecord) -> Conditions:
    """Return the conditions of the graph that is about to be saved."""
    if record.observation is None:
        return {UNACCOUNTED: "its compile was not watched"}
    conditions = _count(cache, kind, record)
    record.observation.stop()
    record.observation = None
    return conditions


def _count(cache: Cache, kind: str, record: GraphRecord) -> Conditions:
    conditions = record.observation.conditions() if record.observation else {}
    count_miss, record.count_miss = record.count_miss, None
    if (why := conditions.get(UNACCOUNTED)) and not record.unaccounted:
        record.unaccounted, reason = why, Miss.UNACCOUNTED_CODE.value
        if record.is_bypassed:
            return conditions
        cache.emit(Event("miss", kind, "", record.name, reason, why))
        with cache.suppress_errors(kind, "record a miss"):
            provisional.record_miss(cache, record.name, reason, why)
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


def attach(cache: Cache, logging_utils: ModuleType, seams: Seams) -> None:
    def track_graph_compiling(original: Any, aot_config: Any, graph_name: str) -> Any:
        scope = original(aot_config, graph_name)
        return _resumed(cache, aot_config, scope) if graph_name == "backward" else scope

    seams.wrap(logging_utils, "track_graph_compiling", track_graph_compiling)
