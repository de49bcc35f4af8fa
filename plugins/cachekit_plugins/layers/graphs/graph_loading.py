"""The lookup that lasts for as long as torch takes to find a graph and to load it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from cachekit import Cache, Key, Lookup, Miss
from cachekit_plugins.common.context import setting
from cachekit_plugins.common.graph_activity import GraphActivity
from cachekit_plugins.layers.graphs import any_gpu, graph_conditions, graph_keys, graph_observations
from cachekit_plugins.layers.graphs.graph_conditions import CompileStart

current: ContextVar["GraphLoad | None"] = ContextVar("cachekit_graph_load", default=None)


class _LatestMiss:
    """When AOTAutograd misses, its FX graphs miss for the same cause, which is recorded once."""

    is_recorded = False


class GraphLoad:
    """One attempt to load a graph. torch's `find_guarded_entry` fills in its lookup."""

    def __init__(self, cache: Cache, kind: str, lookup: Lookup) -> None:
        self._cache, self._kind = cache, kind
        self.lookup = lookup
        self.scope = contextlib.ExitStack()  # It ends with the attempt.
        self.start: CompileStart | None = None
        self.gpu: int | None = None
        self._torch_key = ""
        self._record: graph_keys.GraphRecord | None = None

    def begin(self, torch_key: str) -> None:
        self._torch_key, self._record = torch_key, graph_keys.record_of(self._cache, torch_key)
        self.gpu = any_gpu.gpu_of(torch_key)
        self.start = self._record.start if self._record and not self.lookup.is_nested else None
        if self._record and not self.lookup.is_nested:
            self.scope.enter_context(graph_conditions.checked_against(self._record.inventory))

    def bypass(self, key: Key | None, reason: Miss | None) -> None:
        """Count a miss without asking the store."""
        record, self.lookup.key = self._record, key
        if reason or not (record and record.unaccounted):
            self.lookup.miss(reason or Miss.NO_KEY_FACTS)
        else:
            graph_observations.count_unaccounted(self._cache, self._kind, record)

    def finish(self, *, loaded: bool) -> None:
        cache, lookup, record = self._cache, self.lookup, self._record
        # A part of a graph that DDP has split gets a key, and is compiled without a search.
        compiled = record or graph_keys.not_yet_looked_up()
        if compiled and not loaded and not lookup.is_nested:
            with cache.suppress_errors(self._kind, "watch a compile"):
                graph_observations.begin(cache, self._kind, compiled, lookup)
        with cache.suppress_errors(self._kind, "describe a graph"):
            graph_keys.finish_lookup(cache, self._torch_key, missed=not loaded)
        if not loaded and (lookup.key or self._kind == "fx"):
            cache.state(GraphActivity).announce_miss()
        latest = cache.state(_LatestMiss)
        has_a_cause = lookup.reason not in (None, Miss.AUDITED) and not loaded
        is_wanted = lookup.is_nested or not latest.is_recorded or cache.settings.require_warm
        if has_a_cause and is_wanted:
            lookup.key_inputs = lambda: record.inputs if record else {}
        if self._kind == "aot":
            latest.is_recorded = bool(lookup.key_inputs and lookup.key)


@contextlib.contextmanager
def loading(cache: Cache, kind: str) -> Iterator[GraphLoad]:
    if kind == "aot":
        cache.state(_LatestMiss).is_recorded = False
    with (
        cache.lookup(kind) as lookup,
        setting(current, GraphLoad(cache, kind, lookup)) as load,
        load.scope,
    ):
        yield load
