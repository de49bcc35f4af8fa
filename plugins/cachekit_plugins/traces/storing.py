"""Stores a trace once its graph is stored, which for training is at the first backward."""

import atexit
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from cachekit import Cache
from cachekit.explanation import INPUTS_FILE, inputs_file
from cachekit.key import Key, digest
from cachekit.seams import Seams
from cachekit_plugins.layers import graph_conditions, graph_keys
from cachekit_plugins.traces import refusals
from cachekit_plugins.traces.recording import Recording, current
from cachekit_plugins.traces.refusals import Unprovable, Why
from cachekit_plugins.traces.trace import Trace


class _Waiting(NamedTuple):
    cache: Cache
    name: str
    finish: Callable[[Any], None]


_waiting: dict[str, list[_Waiting]] = {}  # By the key of the AOTAutograd entry.


def store(
    cache: Cache, recording: Recording, key: Key, inputs: dict[str, str], trace: Trace, ended: float
) -> None:
    traced_seconds = ended - recording.started - recording.backend_seconds
    trace.files()  # A refusal is reported now, and not in the middle of a backward.

    def finish(entry: Any) -> None:
        seconds = traced_seconds
        if why := (graph_conditions.of(entry) or {}).get("unshared"):
            refusals.report(cache, key.name, Unprovable(Why.UNCACHED_GRAPH, why))
            return
        if entry is not None:
            trace.graph_guards = entry.guards_expr or ""
            seconds += (entry.forward_time_taken_ns + entry.backward_time_taken_ns) / 1e9
        variant = key.for_guards(digest(trace.outcome["guards"], trace.graph_guards))
        cache.save(variant, lambda: {**trace.files(), INPUTS_FILE: inputs_file(inputs)}, seconds)
        graph = trace.graph_key and graph_keys.key_for(cache, "aot", trace.graph_key)
        cache.needs.add_owner(variant, [graph] if graph else [])

    graphs = recording.attempt.graphs
    if trace.graph_key and graphs[0].entry is None:
        _waiting.setdefault(trace.graph_key, []).append(_Waiting(cache, key.name, finish))
    else:
        finish(graphs[0].entry if graphs else None)


def give_up_waiting() -> None:
    detail = "its graph was never stored: its backward did not run, or torch does not cache it"
    while _waiting:
        for one in _waiting.popitem()[1]:
            refusals.report(one.cache, one.name, Unprovable(Why.UNCACHED_GRAPH, detail))


def attach(cache: Cache, autograd_cache: ModuleType, seams: Seams) -> None:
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
        for one in _waiting.pop(key, ()):
            with cache.contained("trace", "store a trace"):
                one.finish(entry)

    seams.wrap(autograd_cache.AOTAutogradCache, "_lookup", lookup)
    seams.wrap(autograd_cache.AOTAutogradCache, "save", save)
    seams.wrap(autograd_cache.GenericAOTAutogradResult, "wrap_post_compile", wrap_post_compile)


atexit.register(give_up_waiting)
os.register_at_fork(after_in_child=_waiting.clear)
