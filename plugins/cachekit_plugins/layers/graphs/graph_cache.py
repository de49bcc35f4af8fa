"""AOTAutograd and FX graph entries, with every guard variant.

torch's own folder is asked first. What we fetch never goes there, since torch would unpickle it
unchecked. The payload is torch's own pickle, so that Mega-Cache can pass it on as it is.
"""

import base64
import contextlib
import functools
import json
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Event, Kind, Layer, Miss, Patches, Skip, Snapshot, Stage, provisional
from cachekit_plugins.common.context import setting
from cachekit_plugins.layers.cpp import vector_isa
from cachekit_plugins.layers.graphs import (
    any_gpu,
    audit,
    compile_times,
    donation,
    empty_graphs,
    graph_checks,
    graph_conditions,
    graph_keys,
    graph_loading,
    graph_observations,
    shape_guards,
)
from cachekit_plugins.layers.graphs.graph_search import (
    CONDITIONS_FILE,
    GPU_FILE,
    GRAPH_FILE,
    Search,
)
from cachekit_plugins.layers.safety import privacy, rank_sync, source_lines

PATCHES = Patches()
# A training entry comes only with the holder's first backward. Its FX graph is there sooner.
AOT = Kind("aot", ("aot_graph",), Stage.TRACING, rank_sync.may_wait, is_stored_late=True)
FX = Kind("fx", ("fx_graph",), Stage.COMPILING, rank_sync.may_wait)


class _Sink:
    """Stands where torch's remote cache would, to receive the bytes that torch has pickled."""

    def __init__(self) -> None:
        self.value: dict[str, Any] | None = None

    def put(self, key: str, value: dict[str, Any]) -> None:
        self.value = value


_saving: ContextVar[_Sink | None] = ContextVar("cachekit_graph_sink", default=None)


def _attach_conditions(cache: Cache, kind: str, torch_key: str, artifact: Any) -> None:
    record = graph_keys.record_of(cache, torch_key)
    if record is None:
        # Its key may hold the facts of a cache that has been turned off since.
        graph_conditions.attach(artifact, {"unshared": "its compile began before the cache was on"})
    if record is None or record.start is None:
        return
    conditions = record.start.finish()
    if code := graph_observations.finish(cache, kind, record):
        conditions[graph_conditions.CODE] = code
    for name in _named_graphs(artifact):
        part = graph_keys.record_of(cache, name)
        if part and (why := part.unaccounted or part.unshared):
            conditions.setdefault("unshared", why)
    if record.gpu is not None:
        is_exact = record.asks_for_its_gpu or not _can_be_moved(artifact, record.gpu)
        if is_exact or record.means_the_current_gpu:
            conditions[graph_conditions.GPU] = any_gpu.condition(record.gpu, is_exact=is_exact)
    record.unshared = conditions.get("unshared", "")
    graph_conditions.attach(artifact, conditions)


def _can_be_moved(artifact: Any, gpu: int) -> bool:
    are_its_parts_there = all(any_gpu.gpu_of(key) == gpu for key in _named_graphs(artifact))
    return are_its_parts_there and any_gpu.can_be_moved(graph_checks.compiled_graphs(artifact))


def _save(cache: Cache, kind: str, torch_key: str, artifact: Any, sink: _Sink) -> None:
    key, record = graph_keys.key_for(cache, kind, torch_key), graph_keys.record_of(cache, torch_key)
    value = sink.value
    if not (value and key and record):
        return
    if key.facts.get("guards") == "skipped" or graph_checks.bypass_reason(kind):
        return
    if audit.finish(cache, kind, key.name, torch_key, artifact, functools.partial(_peek, cache)):
        return
    if record.unaccounted:  # It has been counted as a bypass.
        return
    if record.unshared:
        reason = Skip.UNRECORDED_CONDITION.value
        cache.emit(Event("skip", kind, str(key), key.name, reason, record.unshared))
        return

    def snapshot() -> Snapshot:
        graphs = graph_checks.compiled_graphs(artifact)
        for graph in graphs:
            graph_checks.refuse_local_paths(graph.source_code)
        files = {
            GRAPH_FILE: source_lines.blanked(base64.b64decode(value["data"])),
            CONDITIONS_FILE: json.dumps(graph_conditions.summary(artifact)).encode(),
        }
        if record.gpu is not None:
            files[GPU_FILE] = str(record.gpu).encode()
        parts = (graph_keys.key_for(cache, "fx", name) for name in _named_graphs(artifact))
        stripped = {privacy.BLANKED_FIELD: len(graphs)} if graphs else {}
        return Snapshot(files, stripped, record.inputs, list(filter(None, parts)))

    with cache.suppress_errors(kind, "store a graph"):
        cache.save(graph_conditions.variant(key, artifact), snapshot, value["time_taken_ms"] / 1000)


def _named_graphs(artifact: Any) -> list[str]:
    """The keys of the FX graphs that an AOTAutograd entry points to."""
    parts = (getattr(artifact, name, None) for name in ("compiled_fw", "compiled_bw"))
    keys = [info[0] for part in parts if (info := getattr(part, "fx_graph_cache_info", None))]
    return [key for key in keys if not key.startswith(empty_graphs.PREFIX)]


def _peek(cache: Cache, torch_key: str, guards: str | None) -> Any:
    """The FX graph that an AOTAutograd entry names, without counting a hit or a miss."""
    from torch._inductor.codecache import FxGraphCache

    for graph, _, _ in FxGraphCache.iterate_over_candidates(True, None, torch_key):
        if graph.guards_expr == guards:
            return graph
    key = graph_keys.key_for(cache, "fx", torch_key)
    with cache.lookup("fx", counted=False) as lookup:
        gpu = any_gpu.gpu_of(torch_key)
        search = key and Search(lookup, key, None, lambda its, _: its == guards, [], gpu)
        return search.found.artifact if search and search.run() and search.found else None


@PATCHES.wrap(
    "torch._inductor.codecache:GuardedCache.iterate_over_candidates", requires="sha256_hash"
)
def _iterate_over_candidates(original: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Passes over the graphs on this disk whose conditions do not hold."""
    load = graph_loading.current.get()
    candidates = original(*args, **kwargs)
    if load is None:
        return candidates  # type: ignore[no-any-return]
    if graph_checks.guards_are_skipped():
        return (it for it in candidates if not graph_conditions.other_code(it[0]))
    return (
        candidate
        for candidate in candidates
        if not graph_conditions.first_unmet(candidate[0], load.start, load.gpu)
    )


@PATCHES.wrap("torch._inductor.codecache:GuardedCache.find_guarded_entry")
def _find_guarded_entry(
    cache: Cache,
    codecache: ModuleType,
    original: Any,
    cls: Any,
    key: str,
    local: bool,
    remote_cache: Any,
    evaluate_guards: Any,
    hints: Any,
) -> Any:
    """Searches the store for a graph that this disk lacks."""
    load = graph_loading.current.get()
    if load is None:  # `CompiledArtifact.load`: the user has chosen this very graph.
        return original(cls, key, local, None, evaluate_guards, hints)
    kind = "fx" if cls is codecache.FxGraphCache else "aot"
    lookup = load.lookup
    load.begin(key)
    own = original(cls, key, local, None, evaluate_guards, hints)
    reason = graph_checks.bypass_reason(kind)
    our_key = graph_keys.key_for(cache, kind, key)
    if reason or our_key is None:
        if own[0] is None:
            load.bypass(our_key, reason)
        return own
    search = Search(lookup, our_key, load.start, evaluate_guards, hints, load.gpu)
    is_audited = load.start is not None and audit.is_wanted(cache)

    def own_file() -> Any:
        return os.path.join(cls._get_tmp_dir_for_key(key), codecache.sha256_hash(own[1]))

    while own[0] is not None and not cache.touch(graph_conditions.variant(our_key, own[0])):
        revoked = own[1]
        with contextlib.suppress(OSError):
            os.remove(own_file())
        own = original(cls, key, local, None, evaluate_guards, hints)
        if own[1] == revoked:  # The revoked file is still there, since torch's folder is read-only.
            own = _full_miss()
    if own[0] is not None and not is_audited:
        return own
    # A lookup on behalf of an AOTAutograd entry leads to no compile, so it takes no lease.
    if own[0] is None and not lookup.is_nested and not audit.is_under_way(cache):
        lookup.find_or_lease(our_key, search.run)
    else:
        search.run()
    found = search.found if lookup.entry else None
    if not is_audited:
        return (*found, {"cache_status_detailed": "hit"}) if found else own

    stored = [audit.Stored(found.artifact, lookup.key)] if found and lookup.key else []
    if own[0] is not None:
        stored.append(audit.Stored(own[0], own_file()))
    audit.begin(cache, key, stored)
    if not stored:
        return own
    lookup.miss(Miss.AUDITED)
    return _full_miss()


def _full_miss() -> tuple[None, None, dict[str, str]]:
    return None, None, {"cache_status_detailed": "full_miss"}


@PATCHES.wrap("torch._inductor.codecache:FxGraphCache._lookup_graph", requires="get_hash")
def _lookup_graph(cache: Cache, original: Any, key: str, *args: Any, **kwargs: Any) -> Any:
    """Counts an FX graph as a hit only once it has loaded."""
    record = graph_keys.record_of(cache, key) or graph_keys.GraphRecord(None)
    started = time.monotonic()
    with graph_loading.loading(cache, "fx") as load:
        lookup = load.lookup
        try:
            graph, info = original(key, *args, **kwargs)
        except Exception as error:
            if lookup.entry is None:
                raise
            lookup.reject(Miss.UNLOADABLE, error)
            graph, info = None, {"cache_status_detailed": "full_miss"}
        if graph is None and lookup.entry:
            lookup.miss(Miss.UNLOADABLE, "torch declined the graph")
        load.finish(loaded=graph is not None)
    if graph is not None:
        compile_times.note_hit(record, graph, started)
    elif not lookup.is_nested:
        compile_times.start(cache, record)
    return graph, info


@PATCHES.wrap("torch._inductor.codecache:FxGraphCache._save_graph")
def _save_graph(
    cache: Cache,
    original: Any,
    key: str,
    compiled_graph: Any,
    example_inputs: Any,
    local: bool,
    remote_cache: Any,
) -> None:
    """Attaches its conditions to an FX graph, and stores it."""
    sink = _Sink()
    _attach_conditions(cache, "fx", key, compiled_graph)
    if record := graph_keys.record_of(cache, key):
        compile_times.stop(cache, record)
        measured = compiled_graph._time_taken_ns
        compiled_graph._time_taken_ns = compile_times.corrected(measured, record)
    original(key, compiled_graph, example_inputs, local, sink)
    _save(cache, "fx", key, compiled_graph, sink)


@PATCHES.wrap("torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.try_load")
def _try_load(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Counts an AOTAutograd entry as a hit only once its graphs have loaded."""
    with graph_loading.loading(cache, "aot") as load:
        lookup = load.lookup
        result = original(*args, **kwargs)
        compiled = result[0] if isinstance(result, tuple) else result
        if compiled is None and lookup.entry:
            lookup.miss(Miss.INCOMPLETE, "a graph that it needs is missing or did not load")
        load.finish(loaded=compiled is not None)
        return result


@PATCHES.wrap("torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.save")
def _save_patch(cache: Cache, original: Any, key: str, entry: Any, remote: bool) -> None:
    """Attaches its conditions to an AOTAutograd entry, and stores it."""
    sink = _Sink()
    _attach_conditions(cache, "aot", key, entry)
    # For the backward, torch takes its graph's time, which is corrected already.
    for name in _named_graphs(entry)[:1]:
        forward = graph_keys.record_of(cache, name)
        entry.forward_time_taken_ns = compile_times.corrected(entry.forward_time_taken_ns, forward)
    with setting(_saving, sink):
        original(key, entry, True)
    _save(cache, "aot", key, entry, sink)


@PATCHES.wrap("torch._functorch._aot_autograd.autograd_cache:AOTAutogradCache.get_remote_cache")
def _get_remote_cache(original: Any) -> Any:
    """Has torch hand us the bytes that it has pickled."""
    return _saving.get()


@PATCHES.wrap(
    "torch._dynamo.package:DiskDynamoCache.path_prefix",
    when=lambda _, it: "path_prefix" in vars(it.DiskDynamoCache),
)
def _path_prefix(cache: Cache, original: Any, self: Any) -> str:
    """Gives precompiled packages a new folder after a revocation, since they hold whole graphs."""
    return f"{original(self)}{provisional.revocations(cache)}"


for module in (vector_isa, donation, shape_guards, graph_observations):
    PATCHES += module.PATCHES
LAYER = Layer(
    "graphs",
    {"torch._functorch._aot_autograd.autograd_cache": graph_observations.attach},
    patches=PATCHES,
    kinds=[AOT, FX],
    needs=("graph_keys", "rank_reads", "privacy", "bundles", "cpp"),
)
