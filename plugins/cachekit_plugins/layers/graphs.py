"""AOTAutograd and FX graph entries, with every guard variant.

torch's own folder is asked first. What we fetch never goes there, since torch would unpickle it
unchecked. The payload is torch's own pickle, so that Mega-Cache can pass it on as it is.
"""

import base64
import functools
import json
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Event, Layer, collector
from cachekit.cache import Snapshot
from cachekit.explanation import INPUTS_FILE, MissRecord, inputs_file
from cachekit.key import Key
from cachekit.lookup import Lookup
from cachekit.messages import describe
from cachekit.reasons import Miss, Skip
from cachekit.seams import Seams
from cachekit_plugins.layers import (
    audit,
    donation,
    graph_checks,
    graph_conditions,
    graph_keys,
    idle_workers,
    leases,
    privacy,
    shape_guards,
    vector_isa,
)
from cachekit_plugins.layers.graph_search import CONDITIONS_FILE, GRAPH_FILE, Found, Search

_loading: ContextVar["GraphLookup | None"] = ContextVar("cachekit_graph_lookup", default=None)


class _Sink:
    """Stands where torch's remote cache would, to receive the bytes that torch has pickled."""

    def __init__(self) -> None:
        self.value: dict[str, Any] | None = None

    def put(self, key: str, value: dict[str, Any]) -> None:
        self.value = value


_saving: ContextVar[_Sink | None] = ContextVar("cachekit_graph_sink", default=None)


def _stamp(torch_key: str, artifact: Any) -> None:
    made = graph_keys.made_here(torch_key)
    if made is None or made.start is None:
        return
    conditions = made.start.finish()
    for part in map(graph_keys.made_here, _named_graphs(artifact)):
        if part and (why := part.unaccounted or part.unshared):
            conditions.setdefault("unshared", why)
    made.unshared = conditions.get("unshared", "")
    graph_conditions.stamp(artifact, conditions)


def _save(cache: Cache, kind: str, torch_key: str, artifact: Any, sink: _Sink) -> None:
    key, made = graph_keys.key_for(cache, kind, torch_key), graph_keys.made_here(torch_key)
    value = sink.value
    if not (value and key and made):
        return
    if key.facts.get("guards") == "skipped" or graph_checks.reason_to_stand_aside(kind):
        return
    if audit.finish(cache, kind, key.name, torch_key, artifact, functools.partial(_peek, cache)):
        return
    if made.unshared:
        reason = Skip.UNRECORDED_CONDITION.value
        cache.emit(Event("skip", kind, str(key), key.name, reason, made.unshared))
        return

    def snapshot() -> Snapshot:
        graphs = graph_checks.compiled_graphs(artifact)
        for graph in graphs:
            graph_checks.refuse_local_paths(graph.source_code)
        files = {
            GRAPH_FILE: base64.b64decode(value["data"]),
            CONDITIONS_FILE: json.dumps(graph_conditions.summary(artifact)).encode(),
            INPUTS_FILE: inputs_file(made.inputs),
        }
        return Snapshot(files, {privacy.BLANKED_FIELD: len(graphs)} if graphs else {})

    with cache.contained(kind, "store a graph"):
        variant = graph_conditions.variant(key, artifact)
        cache.save(variant, snapshot, value["time_taken_ms"] / 1000)
        if kind == "aot":
            parts = (graph_keys.key_for(cache, "fx", name) for name in _named_graphs(artifact))
            cache.needs.add_owner(variant, filter(None, parts))


def _named_graphs(artifact: Any) -> list[str]:
    """The keys of the FX graphs that an AOTAutograd entry points to."""
    parts = (getattr(artifact, name, None) for name in ("compiled_fw", "compiled_bw"))
    return [info[0] for part in parts if (info := getattr(part, "fx_graph_cache_info", None))]


def _peek(cache: Cache, torch_key: str, guards: str | None) -> Any:
    """The FX graph that an AOTAutograd entry names, without counting a hit or a miss."""
    from torch._inductor.codecache import FxGraphCache

    for graph, _, _ in FxGraphCache.iterate_over_candidates(True, None, torch_key):
        if graph.guards_expr == guards:
            return graph
    lookup, key = cache.lookup("fx"), graph_keys.key_for(cache, "fx", torch_key)
    lookup.parent = lookup
    search = key and Search(cache, lookup, key, None, lambda its, _: its == guards, [])
    return search.found.artifact if search and search.run() and search.found else None


def _find(cache: Cache, lookup: Lookup, key: Key, search: Search) -> Found | None:
    # An FX graph that an AOTAutograd entry names is not compiled under that lookup.
    is_shared_out = lookup.parent is None and not audit.is_under_way()
    if is_shared_out:
        leases.claim(cache, key)
    if search.run() is None and is_shared_out and lookup.reason is not Miss.STORE_UNAVAILABLE:
        leases.share(cache, key, search.run)
    return search.found if lookup.entry else None


def _attach_lookup(cache: Cache, codecache: ModuleType, seams: Seams) -> None:
    def iterate_over_candidates(original: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        lookup = _loading.get()
        candidates = original(*args, **kwargs)
        if lookup is None or graph_checks.guards_are_skipped():
            return candidates  # type: ignore[no-any-return]
        return (one for one in candidates if not graph_conditions.first_unmet(one[0], lookup.start))

    def find_guarded_entry(
        original: Any,
        cls: Any,
        key: str,
        local: bool,
        remote_cache: Any,
        evaluate_guards: Any,
        hints: Any,
    ) -> Any:
        lookup = _loading.get()
        if lookup is None:  # `CompiledArtifact.load`: the user has chosen this very graph.
            return original(cls, key, local, None, evaluate_guards, hints)
        kind = "fx" if cls is codecache.FxGraphCache else "aot"
        lookup.begin(key)
        own = original(cls, key, local, None, evaluate_guards, hints)
        reason = graph_checks.reason_to_stand_aside(kind)
        our_key = graph_keys.key_for(cache, kind, key)
        if reason or our_key is None:
            if own[0] is None:
                lookup.stand_aside(our_key, reason)
            return own
        search = Search(cache, lookup, our_key, lookup.start, evaluate_guards, hints)
        is_audited = lookup.start is not None and audit.is_wanted(cache)
        if own[0] is not None and not is_audited:
            cache.keep(graph_conditions.variant(our_key, own[0]))
            return own
        if own[0] is None:
            found = _find(cache, lookup, our_key, search)
        else:
            found = search.found if search.run() else None
        if not is_audited:
            return (*found, {"cache_status_detailed": "hit"}) if found else own

        stored = [audit.Stored(found.artifact, lookup.key)] if found and lookup.key else []
        if own[0] is not None:
            file = os.path.join(cls._get_tmp_dir_for_key(key), codecache.sha256_hash(own[1]))
            stored.append(audit.Stored(own[0], file))
        audit.begin(key, stored)
        if not stored:
            return own
        lookup.miss(Miss.AUDITED)
        return None, None, {"cache_status_detailed": "full_miss"}

    seams.require(codecache, "sha256_hash")
    seams.wrap(codecache.GuardedCache, "iterate_over_candidates", iterate_over_candidates)
    seams.wrap(codecache.GuardedCache, "find_guarded_entry", find_guarded_entry)


class GraphLookup(Lookup):
    """Lasts for as long as torch takes to find a graph and to load it."""

    torch_key = ""
    start: graph_conditions.Start | None = None
    # When AOTAutograd misses, its FX graphs miss for the same cause, which is then said only once.
    cause_is_recorded = False

    def run(self, load: Callable[[], Any]) -> Any:
        reset = _loading.set(self)
        try:
            return load()
        finally:
            _loading.reset(reset)

    def begin(self, torch_key: str) -> None:
        made = graph_keys.made_here(torch_key)
        self.torch_key, self.start = torch_key, made.start if made and not self.parent else None

    def stand_aside(self, key: Key | None, reason: Miss | None) -> None:
        made = graph_keys.made_here(self.torch_key)
        self.key = key
        if reason or not (made and made.unaccounted):
            self.miss(reason or Miss.NO_KEY_FACTS)
            return
        self.miss(Miss.UNACCOUNTED_CODE, made.unaccounted)
        record = MissRecord("", made.name, "", Miss.UNACCOUNTED_CODE.value, made.unaccounted)
        with self._cache.contained(self._kind, "record a miss"):
            self._cache.fleet.record_miss(record)

    def conclude(self, *, loaded: bool) -> None:
        with self._cache.contained(self._kind, "describe a graph"):
            graph_keys.finish_lookup(self.torch_key, missed=not loaded)
        if not loaded and (self.key or self._kind == "fx"):
            collector.stop_sparing()
            idle_workers.wake()
        has_a_cause = self.reason not in (None, Miss.AUDITED) and not loaded
        if has_a_cause and (self.parent or not GraphLookup.cause_is_recorded):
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
        _stamp(key, compiled_graph)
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
        _stamp(key, entry)
        reset = _saving.set(sink)
        try:
            original(key, entry, True)
        finally:
            _saving.reset(reset)
        _save(cache, "aot", key, entry, sink)

    seams.wrap(autograd_cache.AOTAutogradCache, "try_load", try_load)
    seams.wrap(autograd_cache.AOTAutogradCache, "save", save)
    seams.wrap(autograd_cache.AOTAutogradCache, "get_remote_cache", lambda _: _saving.get())


def _attach_output_code(cache: Cache, output_code: ModuleType, seams: Seams) -> None:
    vector_isa.attach(cache, output_code, seams)
    donation.attach_graphs(cache, output_code, seams)


LAYER = Layer(
    "graphs",
    {
        "torch._inductor.codecache": _attach_fx,
        "torch._inductor.output_code": _attach_output_code,
        "torch.fx.experimental.symbolic_shapes": shape_guards.attach,
        "torch._functorch._aot_autograd.aot_autograd_result": donation.attach_autograd,
        "torch._functorch._aot_autograd.autograd_cache": _attach_aot,
    },
    needs=("graph_keys", "rank_reads", "audit", "privacy", "bundles", "cpp"),
)
