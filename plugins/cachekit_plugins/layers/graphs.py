"""AOTAutograd and FX graph entries, with every guard variant.

torch's own folder is asked first. What we fetch never goes there, since torch would unpickle it
unchecked. The payload is torch's own pickle, so that Mega-Cache can pass it on as it is.
"""

import base64
import json
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, collector
from cachekit.cache import Snapshot
from cachekit.entry import Entry
from cachekit.explanation import INPUTS_FILE, inputs_file
from cachekit.key import Key
from cachekit.lookup import Lookup
from cachekit.messages import describe
from cachekit.reasons import Miss
from cachekit.seams import Seams
from cachekit_plugins.layers import (
    graph_checks,
    graph_inputs,
    graph_keys,
    idle_workers,
    leases,
    privacy,
    vector_isa,
)

_GRAPH = "graph.pickle"
_CONDITIONS = "conditions.json"

_loading: ContextVar["GraphLookup | None"] = ContextVar("cachekit_graph_lookup", default=None)


class _Sink:
    """Stands where torch's remote cache would, to receive the bytes that torch has pickled."""

    def __init__(self) -> None:
        self.value: dict[str, Any] | None = None

    def put(self, key: str, value: dict[str, Any]) -> None:
        self.value = value


_saving: ContextVar[_Sink | None] = ContextVar("cachekit_graph_sink", default=None)


def _conditions(artifact: Any) -> dict[str, str]:
    return {
        "guards": artifact.guards_expr or "",
        "cpu": vector_isa.required_host(graph_checks.compiled_graphs(artifact)),
    }


def _variant(key: Key, artifact: Any) -> Key:
    return key.for_guards(json.dumps(_conditions(artifact)))


def _save(cache: Cache, kind: str, torch_key: str, artifact: Any, sink: _Sink) -> None:
    key = graph_keys.key_for(cache, kind, torch_key)
    value = sink.value
    if not (value and key and graph_keys.was_made_here(torch_key)):
        return
    if key.facts.get("guards") == "skipped" or graph_checks.reason_to_stand_aside(kind):
        return

    def snapshot() -> Snapshot:
        graphs = graph_checks.compiled_graphs(artifact)
        for graph in graphs:
            graph_checks.refuse_local_paths(graph.source_code)
        files = {
            _GRAPH: base64.b64decode(value["data"]),
            _CONDITIONS: json.dumps(_conditions(artifact)).encode(),
            INPUTS_FILE: inputs_file(graph_keys.inputs_of(torch_key)),
        }
        return Snapshot(files, {privacy.BLANKED_FIELD: len(graphs)} if graphs else {})

    with cache.contained(kind, "store a graph"):
        variant = _variant(key, artifact)
        cache.save(variant, snapshot, value["time_taken_ms"] / 1000)
        if kind == "aot":
            parts = (graph_keys.key_for(cache, "fx", name) for name in _named_graphs(artifact))
            cache.needs.add_owner(variant, filter(None, parts))


def _named_graphs(entry: Any) -> list[str]:
    """The keys of the FX graphs that an AOTAutograd entry points to."""
    parts = (entry.compiled_fw, entry.compiled_bw)
    return [part.fx_graph_cache_info[0] for part in parts if hasattr(part, "fx_graph_cache_info")]


def _find(
    cache: Cache, lookup: Lookup, key: Key, evaluate_guards: Any, hints: Any
) -> tuple[Any, bytes] | None:
    failed_guards = []

    def accept(entry: Entry) -> bool:
        try:
            conditions = json.loads(entry.files[_CONDITIONS])
            guards = conditions["guards"]
            if guards and not evaluate_guards(guards, hints):
                failed_guards.append(guards)
                return False
            return vector_isa.fits_host(conditions["cpu"])
        except Exception:  # noqa: BLE001 - a guard that cannot be evaluated does not hold
            return False

    def look() -> Entry | None:
        return lookup.find_variant(key, accept)

    # An FX graph that an AOTAutograd entry names is not compiled under that lookup.
    is_compiled_next = lookup.parent is None
    if is_compiled_next:
        leases.claim(cache, key)
    if look() is None and is_compiled_next and lookup.reason is not Miss.STORE_UNAVAILABLE:
        leases.share(cache, key, look)
    entry = lookup.entry
    if entry is None:
        if lookup.reason is Miss.GUARD_FAILED and failed_guards:
            lookup.detail = graph_inputs.failed_guard(failed_guards[0], hints, evaluate_guards)
        return None
    try:
        from torch._inductor.codecache import get_hash

        artifact = pickle.loads(entry.files[_GRAPH])
        for graph in graph_checks.compiled_graphs(artifact):
            # torch writes the source under this name and trusts what it finds there later, so the
            # name must follow from the source and not from the entry's say-so.
            graph.cache_key = get_hash(graph.source_code.strip())
    except Exception as error:  # noqa: BLE001 - the graph is compiled instead
        lookup.reject(Miss.UNLOADABLE, describe(error))
        return None
    return artifact, entry.files[_GRAPH]


def _attach_lookup(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    def find_guarded_entry(
        original: Any,
        cls: Any,
        key: str,
        local: bool,
        remote_cache: Any,
        evaluate_guards: Any,
        hints: Any,
    ) -> Any:
        kind = "fx" if cls is codecache.FxGraphCache else "aot"
        own = original(cls, key, local, None, evaluate_guards, hints)
        lookup = _loading.get()
        if lookup is None:  # `CompiledArtifact.load`: the user has chosen this very graph.
            return own
        lookup.torch_key = key
        reason = graph_checks.reason_to_stand_aside(kind)
        our_key = graph_keys.key_for(cache, kind, key)
        if own[0] is not None:
            if reason is Miss.GUARDS_SKIPPED or vector_isa.fits_host(_conditions(own[0])["cpu"]):
                if our_key and not reason:
                    cache.keep(_variant(our_key, own[0]))
                return own
            own = (None, None, {"cache_status_detailed": "guard_miss"})
        if reason or our_key is None:
            lookup.key = our_key
            lookup.miss(reason or Miss.NO_KEY_FACTS)
        elif found := _find(cache, lookup, our_key, evaluate_guards, hints):
            return *found, {"cache_status_detailed": "hit"}
        return own

    seams.wrap(codecache.GuardedCache, "find_guarded_entry", find_guarded_entry)


class GraphLookup(Lookup):
    """Lasts for as long as torch takes to find a graph and to load it."""

    torch_key = ""
    # When AOTAutograd misses, its FX graphs miss for the same cause, which is then said only once.
    cause_is_recorded = False

    def run(self, load: Callable[[], Any]) -> Any:
        reset = _loading.set(self)
        try:
            return load()
        finally:
            _loading.reset(reset)

    def conclude(self, *, loaded: bool) -> None:
        with self._cache.contained(self._kind, "describe a graph"):
            graph_keys.finish_lookup(self.torch_key, missed=not loaded)
        if not loaded and (self.key or self._kind == "fx"):
            collector.stop_sparing()
            idle_workers.wake()
        if self.reason and not loaded and (self.parent or not GraphLookup.cause_is_recorded):
            self.inputs = lambda: graph_keys.inputs_of(self.torch_key)
        if self._kind == "aot":
            GraphLookup.cause_is_recorded = bool(self.inputs and self.key)


def _attach_fx(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    def lookup_graph(original: Any, *args: Any, **kwargs: Any) -> Any:
        with GraphLookup(cache, "fx") as lookup:
            try:
                graph, info = lookup.run(lambda: original(*args, **kwargs))
            except Exception as error:
                if lookup.entry is None:
                    raise
                lookup.reject(Miss.UNLOADABLE, describe(error))
                graph, info = None, {"cache_status_detailed": "full_miss"}
            if graph is None and lookup.entry:
                lookup.miss(Miss.UNLOADABLE, "torch declined the graph")
            lookup.conclude(loaded=graph is not None)
            return graph, info

    def save_graph(
        original: Any,
        key: str,
        compiled_graph: Any,
        example_inputs: Any,
        local: bool,
        remote_cache: Any,
    ) -> None:
        sink = _Sink()
        vector_isa.stamp(compiled_graph)
        original(key, compiled_graph, example_inputs, local, sink)
        _save(cache, "fx", key, compiled_graph, sink)

    _attach_lookup(cache, codecache, seams)
    seams.require(codecache, "get_hash")
    seams.wrap(codecache.FxGraphCache, "_lookup_graph", lookup_graph)
    seams.wrap(codecache.FxGraphCache, "_save_graph", save_graph)


def _attach_aot(cache: Cache, autograd_cache: ModuleType, seams: Seams) -> None:
    def try_load(original: Any, *args: Any, **kwargs: Any) -> Any:
        GraphLookup.cause_is_recorded = False
        with GraphLookup(cache, "aot") as lookup:
            result = lookup.run(lambda: original(*args, **kwargs))
            compiled = result[0] if isinstance(result, tuple) else result
            if compiled is None and lookup.entry:
                lookup.miss(Miss.INCOMPLETE, "a graph that it needs is missing or did not load")
            lookup.conclude(loaded=compiled is not None)
            return result

    def save(original: Any, key: str, entry: Any, remote: bool) -> None:
        sink = _Sink()
        for graph in graph_checks.compiled_graphs(entry):
            vector_isa.stamp(graph)
        reset = _saving.set(sink)
        try:
            original(key, entry, True)
        finally:
            _saving.reset(reset)
        _save(cache, "aot", key, entry, sink)

    seams.wrap(autograd_cache.AOTAutogradCache, "try_load", try_load)
    seams.wrap(autograd_cache.AOTAutogradCache, "save", save)
    seams.wrap(autograd_cache.AOTAutogradCache, "get_remote_cache", lambda _: _saving.get())


LAYER = Layer(
    "graphs",
    {
        "torch._inductor.codecache": _attach_fx,
        "torch._inductor.output_code": vector_isa.attach,
        "torch._functorch._aot_autograd.autograd_cache": _attach_aot,
    },
    needs=("graph_keys", "privacy", "bundles", "cpp"),
)
