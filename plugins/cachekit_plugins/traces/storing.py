"""Stores a trace once its graph is stored, which for training is at the first backward."""

import atexit
import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from cachekit import Cache, Key, Patches, Seams, Snapshot, digest
from cachekit_plugins.fingerprints.observation import UNACCOUNTED
from cachekit_plugins.layers.graphs import graph_conditions, graph_keys
from cachekit_plugins.traces import ddp_split, skips
from cachekit_plugins.traces.captured_graph import CapturedGraph
from cachekit_plugins.traces.recording import Recording, current
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace
from cachekit_plugins.traces.trace import Trace

PATCHES = Patches()


class _Unfinished(NamedTuple):
    """A trace whose graph has not been stored yet."""

    name: str
    place: str
    graph: CapturedGraph
    finish: Callable[[], None]
    pid: int


class _Waiting(list[_Unfinished]):
    """The unfinished traces."""


def store(
    cache: Cache,
    recording: Recording,
    keys: list[tuple[Key, dict[str, str]]],
    trace: Trace,
    ended: float,
    count_miss: Callable[[], None],
) -> None:
    """Store it under each of the `keys`, which come with their named inputs."""
    name = recording.frame.name
    traced_seconds = ended - recording.started - recording.backend_seconds
    trace.files()  # A refusal is reported now, and not in the middle of a backward.

    graph, place = next(iter(recording.attempt.graphs), None), recording.frame.place
    if graph:
        graph.untraced_calls = []  # The graph may wait long for its backward.

    def snapshot(inputs: dict[str, str], graphs: list[Key]) -> Snapshot:
        return Snapshot(trace.files(), inputs=inputs, parts=graphs)

    def finish() -> None:
        try:
            parts = _parts_of(graph) if graph else []
        except UncacheableTrace as refusal:
            skips.report(cache, name, refusal.at(place))
            return
        guards = [entry.guards_expr or "" for _, entry in parts]
        trace.graph_guards = "\n".join(guards)
        if graph and graph.split:
            trace.parts = tuple(zip(graph.torch_keys, guards, strict=True))
        seconds = traced_seconds + sum(
            (entry.forward_time_taken_ns + entry.backward_time_taken_ns) / 1e9 for _, entry in parts
        )
        count_miss()
        graph_parts = (graph_keys.key_for(cache, "aot", torch_key) for torch_key, _ in parts)
        graphs = list(filter(None, graph_parts))
        for key, inputs in keys:
            # One key has room for few variants, and a job may have thousands of ranks.
            own = (trace.is_of_one_rank and graph_conditions.key_of_this_rank(key)) or key
            variant = own.for_guards(digest(trace.outcome["guards"], trace.graph_guards))
            cache.save(variant, functools.partial(snapshot, inputs, graphs), seconds)

    if graph and not graph.is_stored:
        cache.state(_Waiting).append(_Unfinished(name, place, graph, finish, os.getpid()))
    else:
        finish()


def _parts_of(graph: CapturedGraph) -> list[tuple[str, Any]]:
    """torch's key and the entry of each part. A graph that is not split has one."""
    for entries in graph.entries.values():
        for conditions in map(graph_conditions.of, entries):
            if why := conditions.get(graph_conditions.CODE, {}).get(UNACCOUNTED):
                raise UncacheableTrace(SkipReason.UNACCOUNTED_CODE, why)
            if why := conditions.get("unshared"):
                raise UncacheableTrace(SkipReason.UNCACHED_GRAPH, why)
        if len({entry.guards_expr for entry in entries}) > 1:
            raise UncacheableTrace(SkipReason.DISTRIBUTED, "like parts of it have unlike guards")
    return [(key, graph.entries[key][0]) for key in graph.torch_keys]


def _being_traced() -> list[Any]:
    recording = current.get()
    return recording.attempt.graphs[-1:] if recording else []


@PATCHES.wrap("torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache._lookup")
def _lookup(original: Any, key: str, *args: Any, **kwargs: Any) -> Any:
    """Notes the keys of a trace's graphs."""
    for seen in _being_traced():
        seen.torch_keys.append(key)
    # The trace is about to call a part with fake tensors, which a loaded one does not take.
    return None if ddp_split.is_compiling_a_part() else original(key, *args, **kwargs)


@PATCHES.wrap("torch._functorch._aot_autograd.autograd_cache:check_cacheable")
def _check_cacheable(original: Any, gm: Any) -> None:
    """Lets AOTAutograd cache the parts of a graph that DDP has split."""
    if ddp_split.is_compiling_a_part() and _being_traced():
        ddp_split.check_cacheable(original, gm)
    else:
        original(gm)


@PATCHES.wrap(
    "torch._functorch._aot_autograd.autograd_cache:GenericAOTAutogradResult.wrap_post_compile"
)
def _wrap_post_compile(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes an entry that has served a trace's graph."""
    compiled = original(self, *args, **kwargs)
    for seen in _being_traced():
        seen.entries.setdefault(seen.torch_keys[-1], []).append(self)
    return compiled


@PATCHES.wrap("torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.save")
def _save(
    cache: Cache, autograd_cache: ModuleType, original: Any, key: str, entry: Any, remote: bool
) -> None:
    """Stores the traces that have waited for this graph."""
    counts, waiting = autograd_cache.counters["aot_autograd"], cache.state(_Waiting)
    before = counts["autograd_cache_saved"]
    original(key, entry, remote)
    if counts["autograd_cache_saved"] == before:
        return
    for seen in (*_being_traced(), *(trace.graph for trace in waiting)):
        if key in seen.torch_keys:
            seen.entries.setdefault(key, []).append(entry)
    for trace in [trace for trace in waiting if trace.graph.is_stored]:
        waiting.remove(trace)
        with cache.suppress_errors("trace", "store a trace"):
            trace.finish()


def attach(cache: Cache, seams: Seams) -> None:
    waiting = cache.state(_Waiting)

    def report_unfinished() -> None:
        atexit.unregister(report_unfinished)
        detail = "its graph was never stored: its backward did not run, or torch does not cache it"
        advice = "Use torch.no_grad() where no gradient is needed"
        while waiting:
            if (trace := waiting.pop()).pid == os.getpid():  # A fork leaves this to its parent.
                refusal = UncacheableTrace(SkipReason.UNCACHED_GRAPH, detail, advice)
                skips.report(cache, trace.name, refusal.at(trace.place))

    PATCHES.attach(cache, seams)
    atexit.register(report_unfinished)
    seams.on_undo(report_unfinished)
