"""Sorts the values that Dynamo has wrapped by how a reader can find its own."""

import dataclasses
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch._guards import Source

from cachekit_plugins.traces import guards, trackers
from cachekit_plugins.traces.description import Depth
from cachekit_plugins.traces.objects import ATOMS
from cachekit_plugins.traces.recording import Attempt, Read, Recording
from cachekit_plugins.traces.skips import UncacheableTrace
from cachekit_plugins.traces.trackers import UNKNOWN
from cachekit_plugins.traces.variable_kinds import Cover, cover_of

# The graph or the bytecode makes such a value, or it is an answer that is asked for again.
_NOT_OF_THE_FRAME = ("Constant", "SyntheticLocal", "TempLocal", "RandomValue", "Ephemeral")
_METHODS = (types.MethodType, staticmethod, classmethod, property)


@dataclasses.dataclass
class Wrapped:
    """The values of a trace that its guards do not lead to, or do not compare."""

    reads: dict[Any, bool] = dataclasses.field(default_factory=dict)  # Whether each is whole.
    shapes: dict[Any, None] = dataclasses.field(default_factory=dict)  # These lead to tensors.
    # No source leads to these. Each must be among the described objects, if it is the program's.
    loose: list[tuple[Any, Depth]] = dataclasses.field(default_factory=list)
    places: dict[Any, str] = dataclasses.field(default_factory=dict)  # By source.
    modules: set[str] = dataclasses.field(default_factory=set)


def collect_reads(recording: Recording, known_globals: Collection[str]) -> Wrapped:
    attempt, values, wrapped = recording.attempt, guards.Values(recording.frame), Wrapped()
    for each in (attempt, *recording.earlier):
        for source, read in _reads_of(each):
            wrapped.places.setdefault(source, read.place)
            if _can_be_read(source, known_globals) and _leads_to(values, source, read.value):
                wrapped.reads[source] = read.is_whole or wrapped.reads.get(source, False)
            elif each is attempt and type(read.value) not in ATOMS and read.value is not UNKNOWN:
                wrapped.loose += [] if _is_made(source) else [(read.value, Depth.NAMED)]
            if type(read.value) is types.ModuleType and read.value.__name__ in sys.modules:
                wrapped.modules.add(read.value.__name__)
    for moved in attempt.reused:
        _add_reuse(attempt, moved, values, wrapped)
    for tracker in attempt.sourceless:
        value = trackers.real_value(tracker)
        # A graph module is one that Dynamo has just made of a traced body.
        is_plain = type(value) in ATOMS or issubclass(type(value), torch.fx.GraphModule)
        if tracker.source is None and value is not UNKNOWN and not is_plain:
            wrapped.loose.append((type(value) if trackers.is_new(tracker) else value, Depth.NAMED))
    wrapped.loose += [(container, Depth.NAMED) for container in attempt.copied]
    wrapped.loose += [(obj, Depth.WHOLE) for obj in attempt.folded.values()]
    return wrapped


def _reads_of(attempt: Attempt) -> Iterator[tuple[Any, Read]]:
    yield from attempt.reads.items()
    for tracker in attempt.sourced:
        try:
            cover = cover_of(type(tracker))
        except UncacheableTrace:  # This is an attempt that Dynamo has dropped.
            continue
        source = tracker.source
        if cover is not Cover.DERIVED and source is not None:
            known = attempt.reads.get(source)
            if known is None or (cover is Cover.WHOLE and not known.is_whole):
                place = known.place if known else ""
                yield source, Read(cover is Cover.WHOLE, trackers.real_value(tracker), place)


def _roots(source: Any) -> list[Any]:
    return [step for step in guards.with_bases(source, set()) if not hasattr(step, "base")]


def _is_made(source: Any) -> bool:
    kinds = (type(root).__name__.removesuffix("Source") for root in _roots(source))
    return any(kind in _NOT_OF_THE_FRAME for kind in kinds)


def _can_be_read(source: Any, known_globals: Collection[str]) -> bool:
    names = (getattr(root, "global_name", None) for root in _roots(source))
    is_known = all(name is None or name in known_globals for name in names)
    return is_known and bool(source.name) and not _is_made(source)


def _leads_to(values: guards.Values, source: Any, value: Any) -> bool:
    """Dynamo never reads a source that it does not guard, so a source may well be wrong."""
    try:
        found = values.of(source)
    except Exception:  # noqa: BLE001 - its value then counts as one without a source
        return False
    is_one_object = issubclass(type(value), type | types.FunctionType | torch.nn.Module)
    return found is value or not is_one_object or type(found) in _METHODS


def _add_reuse(
    attempt: Attempt, moved: dict[Any, Any], values: guards.Values, wrapped: Wrapped
) -> None:
    """Describe for the later use of a region all that was read for the first."""
    by_value = {
        check.source
        for check in (attempt.recipe.checks if attempt.recipe else ())
        if check.method.removeprefix(guards.LEFT_OUT) in (*guards.BY_VALUE, "ID_MATCH")
    }
    guarded = (check.source for check in (attempt.recipe.checks if attempt.recipe else ()))
    for source in dict.fromkeys([*guarded, *attempt.reads]):
        if not isinstance(source, Source) or moved.keys().isdisjoint(guards.bases_of(source)):
            continue
        twin = source.clone(lambda step: moved.get(step, step))
        if _leads_to(values, twin, UNKNOWN):
            is_whole = source in by_value or wrapped.reads.get(source, False)
            if issubclass(kind := type(values.of(twin)), torch.Tensor):
                wrapped.shapes[twin] = None
            is_whole &= not issubclass(kind, torch.Tensor | torch.nn.Module)
            wrapped.reads[twin] = is_whole or wrapped.reads.get(twin, False)
