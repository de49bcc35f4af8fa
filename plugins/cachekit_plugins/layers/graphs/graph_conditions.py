"""What a compile turned out to depend on, beyond its key and its guards.

It is attached to the finished graph, so that torch's own files carry it as well as our entries.
"""

import contextlib
import json
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from cachekit import Cache, Key, digest
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints import distributed, observation
from cachekit_plugins.fingerprints.graph_facts import GraphSubject, nodes_of, values_of
from cachekit_plugins.fingerprints.inventory import Inventory
from cachekit_plugins.layers.cpp import vector_isa
from cachekit_plugins.layers.graphs import any_gpu, donation, graph_checks, shape_guards
from cachekit_plugins.layers.safety import out_of_memory, rank_reads

_STAMP = "cachekit_conditions"
# The conditions are plain values, so that a torch without cachekit can load the graph too.
Conditions = dict[str, Any]
CODE, GPU = "foreign code", "gpu"

# This gives the inventory of the compile that a lookup stands for. There is none where the user
# loads a saved artifact, and has so chosen the code that it was made with.
_inventory: ContextVar[Callable[[], Inventory] | None] = ContextVar(
    "cachekit_inventory", default=None
)


class CompileStart:
    """How things stood when a graph's key was made."""

    def __init__(self, cache: Cache, subject: GraphSubject, *, is_backward: bool) -> None:
        from torch._inductor.codecache import FxGraphCache

        self.assumed, self.hints = "", []
        self.donated = donation.donated_inputs() if is_backward else []
        self._cache, self._reads = cache, rank_reads.mark(cache)
        self._failed_allocations = out_of_memory.count()
        self._shape_env = None
        shape_env = FxGraphCache._get_shape_env()
        if shape_env is None or graph_checks.guards_are_skipped() or not shape_env.var_to_range:
            return
        nodes = list(nodes_of(subject.graph_module))
        symints = FxGraphCache._filter_backed_symints(subject.example_inputs)
        self._shape_env, self._old_guards = weakref.ref(shape_env), len(shape_env.guards)
        self._symbols = shape_guards.symbols_in(values_of(subject.example_inputs, nodes))
        self._sizes = shape_guards.symbols_in(symints)
        self.assumed = shape_guards.known_so_far(shape_env, symints) if symints else ""
        self.hints = [str(symint.node.hint) for symint in symints]

    def finish(self) -> Conditions:
        reads = rank_reads.since(self._cache, self._reads)
        sizes = distributed.group_sizes()
        named = (read.removeprefix(rank_reads.SIZE_OF) for read in reads)
        groups = sorted(set(named) - reads)
        is_placed = rank_reads.RANK in reads or not sizes.keys() >= set(groups)
        found = {
            "assumed": self.assumed,
            "hints": self.hints,
            "donated": self.donated,
            "group sizes": {} if is_placed else {name: sizes[name] for name in groups},
            "placement": distributed.placement() if is_placed else "",
            "unshared": self._why_unshared(reads),
        }
        return {name: value for name, value in found.items() if value}

    def _why_unshared(self, reads: set[str]) -> str:
        if rank_reads.COLLECTIVE in reads:
            return "ranks talked to each other while they compiled it"
        if out_of_memory.count() != self._failed_allocations:
            return "the GPU ran out of memory while it was compiled"
        shape_env = self._shape_env and self._shape_env()
        lost = shape_env and shape_guards.first_lost(
            shape_env, self._symbols, self._sizes, self._old_guards
        )
        return f"it rests on the guard {lost}, which torch does not keep" if lost else ""


@contextlib.contextmanager
def checked_against(inventory: Callable[[], Inventory] | None) -> Iterator[None]:
    with setting(_inventory, inventory or _inventory.get()):
        yield


def attach(artifact: Any, conditions: Conditions) -> None:
    setattr(artifact, _STAMP, conditions)
    for graph in graph_checks.compiled_graphs(artifact):
        vector_isa.attach(graph)
        setattr(graph, _STAMP, conditions)


def of(artifact: Any) -> Conditions:
    """One that was compiled without cachekit has none, and is found only by a saved artifact."""
    return getattr(artifact, _STAMP, {})


def summary(artifact: Any) -> dict[str, Any]:
    """What sets one variant apart from the others under the same key."""
    return {
        "guards": artifact.guards_expr or "",
        "cpu": vector_isa.required_host(graph_checks.compiled_graphs(artifact)),
        **{name: value for name, value in of(artifact).items() if name != "hints"},
    }


def key_of_this_rank(key: Key) -> Key | None:
    """A graph that read its rank has a key of its own, since one key has room for few variants."""
    return _placed(key, distributed.placement()) if distributed.is_initialized() else None


def variant(key: Key, artifact: Any) -> Key:
    conditions = summary(artifact)
    if "placement" in conditions:
        key = _placed(key, conditions["placement"])
    return key.for_guards(json.dumps(conditions))


def _placed(key: Key, placement: str) -> Key:
    return replace(key, digest=digest(key.digest, placement))


def first_unmet(artifact: Any, start: CompileStart | None, gpu: int | None) -> str | None:
    """Why this process must not use the graph. Its guards are checked elsewhere.

    There is no `start` for a graph that an AOTAutograd entry or a trace names and vouches for.
    """
    conditions = of(artifact)
    if conditions.get("unshared"):
        return str(conditions["unshared"])
    if not vector_isa.fits_host(summary(artifact)["cpu"]):
        return "its C++ is for another CPU"
    if objection := any_gpu.first_unmet(conditions.get(GPU), gpu):
        return objection
    if "placement" in conditions and conditions["placement"] != distributed.placement():
        return f"it was compiled for the rank {conditions['placement']}"
    wanted = conditions.get("group sizes")
    if wanted and not wanted.items() <= distributed.group_sizes().items():
        return "it was compiled for process groups of other sizes"
    # torch would add the writer's guards to ours, and they may contradict the ranges set here.
    assumed = shape_guards.clauses(conditions.get("assumed"))
    if start and (extra := assumed - shape_guards.clauses(start.assumed)):
        return f"it was compiled for a program that assumes {min(extra)}"
    is_backward = getattr(artifact, "fx_kwargs", {}).get("is_backward")
    if is_backward and conditions.get("donated", []) != donation.donated_inputs():
        return "other saved tensors were donated to it"
    return other_code(artifact)


def other_code(artifact: Any) -> str | None:
    """Why the foreign code in this process might not compile the graph as it was compiled."""
    conditions, here = of(artifact).get(CODE), _inventory.get()
    return observation.first_unmet(conditions, here()) if conditions and here else None
