"""Makes a graph's stored compile time that of a cold compile, whatever hit while it was made.

The precompiled header is left out. Its cost is shared by all the graphs of a process.
"""

import time
from typing import Any

from cachekit import Cache, provisional
from cachekit_plugins.layers.cpp.build_times import HeaderTime
from cachekit_plugins.layers.graphs.graph_keys import GraphRecord


def _running_total(cache: Cache) -> float:
    return provisional.reporter(cache).run.seconds_spared - cache.state(HeaderTime).seconds


def start(cache: Cache, record: GraphRecord) -> None:
    record.spared_before = _running_total(cache)


def stop(cache: Cache, record: GraphRecord) -> None:
    record.seconds_to_add = _running_total(cache) - record.spared_before


def note_hit(record: GraphRecord, graph: Any, started: float) -> None:
    """A graph brings its own time, also from the folder of another rank on this disk."""
    record.seconds_to_add = (graph._time_taken_ns or 0) / 1e9 - (time.monotonic() - started)


def corrected(nanoseconds: int, record: GraphRecord | None) -> int:
    seconds = record.seconds_to_add if record else 0
    return max(0, nanoseconds + int(seconds * 1e9))
