"""A graph as an entry, and the search for a stored variant that is right for this process."""

import json
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cachekit import Entry, Files, Key, Lookup, Miss
from cachekit_plugins.layers.cpp import vector_isa
from cachekit_plugins.layers.graphs import any_gpu, graph_conditions, graph_inputs, graph_pickles
from cachekit_plugins.layers.graphs.relocation import Relocation

GRAPH_FILE, CONDITIONS_FILE = "graph.pickle", "conditions.json"
GPU_FILE = "gpu.txt"  # A graph for any GPU has the index of its writer's in here.


class Found(NamedTuple):
    """A stored graph, and the pickle that it was loaded from."""

    artifact: Any
    content: bytes


class Search:
    """It may be run again, as it is after a wait for another process."""

    def __init__(
        self,
        lookup: Lookup,
        key: Key,
        start: graph_conditions.CompileStart | None,
        evaluate_guards: Callable[[str, Any], object],
        hints: Sequence[Any],
        gpu: int | None,
    ) -> None:
        self._lookup, self._key, self._start, self._gpu = lookup, key, start, gpu
        self._evaluate_guards, self._hints = evaluate_guards, hints
        self._objections: list[str] = []
        self._error: Exception | None = None
        self.found: Found | None = None

    def run(self) -> Entry | None:
        lookup = self._lookup
        # Most graphs do not read their rank, and are stored under the key of all ranks.
        lookup.find_variant(
            self._key,
            self._accept,
            fallback=graph_conditions.key_of_this_rank(self._key),
            may_fit=self._may_fit,
        )
        if lookup.reason is Miss.GUARD_FAILED and self._objections:
            lookup.detail = self._objections[0]
        entry = lookup.entry
        if entry and self._error:
            lookup.reject(Miss.UNLOADABLE, self._error)
        return entry

    def _accept(self, entry: Entry) -> bool:
        if not self._may_fit(entry.files.get(CONDITIONS_FILE, b"")):
            return False
        try:
            found, self._error = _load(entry.files, self._gpu), None
        except Exception as error:  # noqa: BLE001 - the graph is compiled instead
            self._error = error
            return True
        if objection := graph_conditions.first_unmet(found.artifact, self._start, self._gpu):
            self._objections.append(objection)
            return False
        self.found = found
        return True

    def _may_fit(self, summary: str | bytes) -> bool:
        """What can be told without unpickling the graph."""
        try:
            conditions = json.loads(summary)
            guards, evaluate = conditions["guards"], self._evaluate_guards
            if guards and not evaluate(guards, self._hints):
                self._objections.append(graph_inputs.failed_guard(guards, self._hints, evaluate))
                return False
            if objection := any_gpu.first_unmet(conditions.get(graph_conditions.GPU), self._gpu):
                self._objections.append(objection)
                return False
            return vector_isa.fits_host(conditions["cpu"])
        except Exception:  # noqa: BLE001 - a guard that cannot be evaluated does not hold
            return False


def _load(files: Files, gpu: int | None) -> Found:
    content = files[GRAPH_FILE]
    if gpu is None or (writers := int(files[GPU_FILE])) == gpu:
        return Found(graph_pickles.loads(content), content)
    artifact = graph_pickles.loads(content, Relocation(writers, gpu))
    return Found(artifact, pickle.dumps(artifact))  # Mega-Cache passes this on.
