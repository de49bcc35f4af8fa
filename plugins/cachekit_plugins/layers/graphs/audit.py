"""Compiles a graph that would have hit, and compares it with the stored one."""

import contextlib
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from cachekit import Cache, Key, Layer, Patches, Seams
from cachekit_plugins.common import auditing
from cachekit_plugins.layers.cpp import vector_isa
from cachekit_plugins.layers.graphs import audit_text, graph_checks, graph_conditions
from cachekit_plugins.layers.safety import rank_sync

PATCHES = Patches()
# This returns the FX graph for the key and the guards that an AOTAutograd entry names, or None.
Fetch = Callable[[str, str | None], Any]


class Stored(NamedTuple):
    """A graph that would have been served, from an entry or from a file of torch's."""

    artifact: Any
    place: Key | str


@dataclass
class _Compile:
    """The audit of one of Dynamo's graphs, with its forward and its backward."""

    padded: bool = False
    tuned: bool = False
    has_differed: bool = False
    stored: dict[str, list[Stored]] = field(default_factory=dict)  # Its keys are torch's.
    fresh: dict[str, Any] = field(default_factory=dict)


class _Audits:
    """The audits that are under way, by the shape environment of each compile."""

    def __init__(self) -> None:
        self.compiles: weakref.WeakKeyDictionary[Any, _Compile] = weakref.WeakKeyDictionary()
        self.is_attached = False


def _shape_env() -> Any:
    """It stands for the compile, since a backward that is compiled later gets the same."""
    from torch._inductor.codecache import FxGraphCache

    return FxGraphCache._get_shape_env()


def _current(cache: Cache) -> _Compile | None:
    compiles = cache.state(_Audits).compiles
    shape_env = _shape_env() if compiles else None
    return None if shape_env is None else compiles.get(shape_env)


def is_wanted(cache: Cache) -> bool:
    """Where only some ranks audit, one that does must not come to be waited for."""
    audits, is_alone = cache.state(_Audits), cache.settings.audit < 1
    return (
        audits.is_attached
        and auditing.is_drawn(cache)
        and not (is_alone and (cache.leases.holds_any() or not rank_sync.may_wait()))
    )


def is_under_way(cache: Cache) -> bool:
    current = _current(cache)
    return current is not None and bool(current.stored)


def begin(cache: Cache, torch_key: str, stored: list[Stored]) -> None:
    current = cache.state(_Audits).compiles.setdefault(_shape_env(), _Compile())
    if stored:
        current.stored[torch_key] = stored


def finish(cache: Cache, kind: str, name: str, torch_key: str, fresh: Any, fetch: Fetch) -> bool:
    """Returns whether an entry was compared, in which case `fresh` is not to be uploaded."""
    current = _current(cache)
    if current is None:
        return False
    current.fresh[torch_key] = fresh
    audited, differences = current.stored.pop(torch_key, []), []
    for stored in audited:
        difference = None
        with cache.suppress_errors(kind, "audit a graph"):
            compare = _of_autograd if kind == "aot" else _of_graphs
            difference = compare(current, stored.artifact, fresh, fetch)
        if difference:
            differences.append(difference)
            _withdraw(cache, stored.place)
        elif isinstance(stored.place, Key):
            cache.touch(stored.place)
    if not current.stored:
        current.fresh.clear()
    if differences and not current.has_differed:
        current.has_differed = True  # Its other entries differ for the same cause.
        auditing.report(cache, kind, name, differences[0])
    return any(isinstance(stored.place, Key) for stored in audited)


def _withdraw(cache: Cache, place: Key | str) -> None:
    if isinstance(place, Key):
        cache.withdraw(place)
    else:
        with contextlib.suppress(OSError):
            os.remove(place)


def _of_autograd(current: _Compile, stored: Any, fresh: Any, fetch: Fetch) -> str | None:
    if difference := audit_text.first_differences(*map(audit_text.traced, (stored, fresh))):
        return difference
    for part in ("compiled_fw", "compiled_bw") if not current.padded else ():
        old, new = getattr(stored, part), getattr(fresh, part)
        if hasattr(old, "fx_graph_cache_info") and hasattr(new, "fx_graph_cache_info"):
            old_key, new_key = old.fx_graph_cache_info[0], new.fx_graph_cache_info[0]
            if old_key == new_key:
                continue  # That graph has had an audit of its own.
            old = fetch(old_key, old.fx_graph_guard_expr)
            new = current.fresh.get(new_key) or fetch(new_key, new.fx_graph_guard_expr)
        else:
            old, new = getattr(old, "result", None), getattr(new, "result", None)
        are_there = all(map(graph_checks.compiled_graphs, (old, new)))
        if are_there and (difference := _of_graphs(current, old, new, fetch)):
            return difference
    return None


def _of_graphs(current: _Compile, stored: Any, fresh: Any, _: Fetch) -> str | None:
    pair = (stored, fresh)
    difference = audit_text.first_differences(*map(audit_text.after_passes, pair))
    is_timed = current.tuned or any(
        name.startswith("benchmarking.") for graph in pair for name in graph.counter_deltas
    )
    if difference or is_timed or _what_code_is_fitted_to(stored) != _what_code_is_fitted_to(fresh):
        return difference
    return audit_text.first_differences(*map(audit_text.generated, pair))


def _what_code_is_fitted_to(graph: Any) -> tuple[object, ...]:
    """Inductor picks tilings by the sizes that it saw first, and they stay right for others."""
    conditions = graph_conditions.of(graph)
    fitted = (conditions.get(name) or None for name in ("hints", "assumed", "donated"))
    return (*fitted, vector_isa.width_of(graph))


def _is_on(cache: Cache, _: ModuleType) -> bool:
    return bool(cache.settings.audit)


@PATCHES.wrap("torch._inductor.fx_passes.pad_mm:get_cached_should_pad", when=_is_on)
def _get_cached_should_pad(cache: Cache, original: Any, key: str) -> Any:
    """Notes that an audited graph depends on the timing of a padded product."""
    if current := _current(cache):
        current.padded = True
    return original(key)


@PATCHES.wrap("torch._inductor.codecache:PersistentCache.lookup", when=_is_on)
def _lookup(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes that an audited graph depends on the timings of choices."""
    if current := _current(cache):
        current.tuned = True
    return original(*args, **kwargs)


def _attach(cache: Cache, _: ModuleType, seams: Seams) -> None:
    seams.set(cache.state(_Audits), "is_attached", bool(cache.settings.audit))


LAYER = Layer("audit", {"torch._inductor.codecache": _attach}, patches=PATCHES)
