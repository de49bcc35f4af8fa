"""Unpickles a stored graph, for this process and its GPU."""

import importlib
import io
import pickle
import sys
from typing import Any

from cachekit_plugins.layers.graphs import graph_checks
from cachekit_plugins.layers.graphs.relocation import Relocation

_CHOOSES_DECOMPOSITIONS = ("torch._inductor.decomposition", "select_decomp_table")


class _Unpickler(pickle.Unpickler):
    """A graph names the function that chose its decompositions, and a hit never calls that."""

    relocation: Relocation | None = None

    def find_class(self, module: str, name: str) -> Any:
        if self.relocation and (substitute := self.relocation.substitute_for(module, name)):
            return substitute
        if (module, name) == _CHOOSES_DECOMPOSITIONS and module not in sys.modules:
            return _decompositions
        return super().find_class(module, name)


def _decompositions() -> Any:
    module, name = _CHOOSES_DECOMPOSITIONS
    return getattr(importlib.import_module(module), name)()


def loads(content: bytes, relocation: Relocation | None = None) -> Any:
    """It holds an FX or AOTAutograd entry, or a tuple that starts with one."""
    from torch._inductor.codecache import get_hash

    unpickler = _Unpickler(io.BytesIO(relocation.of_pickle(content) if relocation else content))
    unpickler.relocation = relocation
    loaded = unpickler.load()
    artifact = loaded[0] if type(loaded) is tuple else loaded
    for graph in graph_checks.compiled_graphs(artifact):
        # torch writes the source under this name and trusts what it finds there later, so the name
        # must follow from the source and not from the entry's say-so.
        graph.cache_key = get_hash(graph.source_code.strip())
    if relocation:
        relocation.of_numbers(artifact)
    return loaded
