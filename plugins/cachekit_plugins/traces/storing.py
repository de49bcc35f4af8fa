"""Stores a trace once its graph is stored, which for training is at the first backward."""

import atexit
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from cachekit import Cache, Key, Seams, digest, provisional
from cachekit.provisional import INPUTS_FILE, inputs_file
from cachekit_plugins.layers.graphs import graph_conditions, graph_keys
from cachekit_plugins.traces import bypass
from cachekit_plugins.traces.bypass import BypassReason, UncacheableTrace
from cachekit_plugins.traces.recording import Recording, current
from cachekit_plugins.traces.trace import Trace


class _Unfinished(NamedTuple):
    """A trace whose graph has not been stored yet."""

    name: str
    finish: Callable[[Any], None]
    pid: int


class _Waiting(dict[str, list[_Unfinished]]):
    """The unfinished traces, by the key of their AOTAutograd entry."""


def store(
    cache: Cache, recording: Recording, key: Key, inputs: dict[str, str], trace: Trace, ended: float
) -> None:
    traced_seconds = ended - recording.started - recording.backend_seconds
    trace.files()  # A refusal is reported now, and not in the middle of a backward.

    def finish(entry: Any) -> None:
        seconds = traced_seconds
        if why := (graph_conditions.of(entry) or {}).get("unshared"):
            bypass.report(cache, key.name, UncacheableTrace(BypassReason.UNCACHED_GRAPH, why))
            return
        if entry is not None:
            trace.graph_guards = entry.guards_expr or ""
            seconds += (entry.forward_time_taken_ns + entry.backward_time_taken_ns) / 1e9
        variant = key.for_guards(digest(trace.outcome["guards"], trace.graph_guards))
        cache.save(variant, lambda: {**trace.files(), INPUTS_FILE: inputs_file(inputs)}, seconds)
        graph = trace.graph_key and graph_keys.key_for(cache, "aot", trace.graph_key)
        provisional.add_owner(cache, variant, [graph] if graph else [])

    graphs = recording.attempt.graphs
    if trace.graph_key and graphs[0].entry is None:
        unfinished = _Unfinished(key.name, finish, os.getpid())
        cache.state(_Waiting).setdefault(trace.graph_key, []).append(unfinished)
    else:
        finish(graphs[0].entry if graphs else None)


def attach(cache: Cache, autograd_cache: ModuleType, seams: Seams) -> None:
    waiting = cache.state(_Waiting)

    def report_unfinished() -> None:
        atexit.unregister(report_unfinished)
        detail = "its graph was never stored: its backward did not run, or torch does not cache it"
        while waiting:
            for trace in waiting.popitem()[1]:
                if trace.pid == os.getpid():  # A forked child leaves this to its parent.
                    refusal = UncacheableTrace(BypassReason.UNCACHED_GRAPH, detail)
                    bypass.report(cache, trace.name, refusal)

    def being_traced() -> list[Any]:
        recording = current.get()
        return recording.attempt.graphs[-1:] if recording else []

    def lookup(original: Any, key: str, *args: Any, **kwargs: Any) -> Any:
        for seen in being_traced():
            seen.torch_keys.append(key)
        return original(key, *args, **kwargs)

    def wrap_post_compile(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = original(self, *args, **kwargs)
        for seen in being_traced():
            seen.entry = self
        return compiled

    def save(original: Any, key: str, entry: Any, remote: bool) -> None:
        counts = autograd_cache.counters["aot_autograd"]
        before = counts["autograd_cache_saved"]
        original(key, entry, remote)
        if counts["autograd_cache_saved"] == before:
            return
        for seen in being_traced():
            seen.entry = entry
        for trace in waiting.pop(key, ()):
            with cache.suppress_errors("trace", "store a trace"):
                trace.finish(entry)

    seams.wrap(autograd_cache.AOTAutogradCache, "_lookup", lookup)
    seams.wrap(autograd_cache.AOTAutogradCache, "save", save)
    seams.wrap(autograd_cache.GenericAOTAutogradResult, "wrap_post_compile", wrap_post_compile)
    atexit.register(report_unfinished)
    seams.on_undo(report_unfinished)
