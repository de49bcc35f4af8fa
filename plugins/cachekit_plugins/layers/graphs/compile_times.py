"""Makes a graph's stored compile time that of a cold compile, whatever hit while it was made.

The precompiled header is left out. Its cost is shared by all the graphs of a process.
"""

from collections.abc import Iterable

from cachekit import Cache, provisional
from cachekit_plugins.layers.cpp.build_times import HeaderTime
from cachekit_plugins.layers.graphs.graph_keys import GraphRecord


def _running_total(cache: Cache) -> float:
    return provisional.seconds_spared(cache) - cache.state(HeaderTime).seconds


def start(cache: Cache, record: GraphRecord) -> None:
    record.spared_before = _running_total(cache)


def stop(cache: Cache, record: GraphRecord) -> None:
    record.seconds_to_add = _running_total(cache) - record.spared_before


def corrected(nanoseconds: int, records: Iterable[GraphRecord | None]) -> int:
    seconds = sum(record.seconds_to_add for record in records if record)
    return max(0, nanoseconds + int(seconds * 1e9))
