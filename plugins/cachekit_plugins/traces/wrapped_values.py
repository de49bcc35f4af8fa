"""Notes every value that Dynamo wraps and every attribute that it looks up, guarded or not."""

import dataclasses
import importlib.util
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch._guards import Source

from cachekit import Patch, Patches, Seams
from cachekit_plugins.fingerprints import distributed
from cachekit_plugins.fingerprints.libraries import has_user_code, is_library
from cachekit_plugins.traces import guards, questions, trackers
from cachekit_plugins.traces.bypass import BypassReason, UncacheableTrace
from cachekit_plugins.traces.description import Depth
from cachekit_plugins.traces.objects import ATOMS
from cachekit_plugins.traces.questions import Repeat
from cachekit_plugins.traces.recording import Attempt, Read, Recording, current, noting
from cachekit_plugins.traces.trackers import UNKNOWN
from cachekit_plugins.traces.variable_kinds import Cover, cover_of, name_of

PATCHES = Patches()
_REGIONS = "torch._dynamo.variables.invoke_subgraph"
_LOOKUPS = ("var_getattr", "tp_getattro_impl", "getattro_impl")
_HOLD_NOTHING = ("Null", "Constant", "Cell", "Tuple", "List", "ConstDict", "Tensor")
_OPAQUE = ("CustomClassObject", "TorchScriptObject")
_LINES = ("tb_lineno", "tb_lasti", "lineno", "filename", "line", "f_lineno", "f_code")
# The graph or the bytecode makes such a value, or it is an answer that is asked for again.
_NOT_OF_THE_FRAME = ("Constant", "SyntheticLocal", "TempLocal", "RandomValue", "Ephemeral")


def attach(seams: Seams) -> None:
    """Patch the trackers. Only a process that traces needs this."""
    kinds = trackers.classes()
    trackers.replace_in_each(seams, kinds[:1], "__init__", _noting_trackers)
    trackers.replace_in_each(seams, kinds, "call_obj_hasattr", _noting_presence)
    for name in _LOOKUPS:
        trackers.replace_in_each(seams, kinds, name, _noting_lookups)
    builder = torch._dynamo.variables.builder
    trackers.replace_in_each(seams, [builder.VariableBuilder], "__call__", _noting_sources)
    create = builder.SourcelessBuilder.create
    seams.set(builder.SourcelessBuilder, "create", staticmethod(_noting_sourceless(create)))
    if importlib.util.find_spec(_REGIONS):  # Older releases trace each use of a region.
        seams.wrap(importlib.import_module(_REGIONS), "stamp_out_subgraph", _stamp_out_subgraph)


def _noting_trackers(original: Any) -> Any:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if (recording := current.get()) is None:
            return
        attempt, kind = recording.attempt, type(self)
        if kind not in attempt.kinds:
            attempt.kinds[kind] = attempt.place()
        if self.source is not None:
            attempt.sourced.append(self)
            if type(self.source).__name__ == "RandomValueSource":  # Dynamo has drawn an example.
                attempt.kinds.setdefault(
                    torch._dynamo.variables.misc.RandomVariable, attempt.place()
                )
        elif name_of(kind) not in _HOLD_NOTHING:
            attempt.sourceless.append(self)

    return __init__


def _noting_sources(original: Any) -> Any:
    def __call__(self: Any, value: Any) -> Any:
        source, tracker = self.source, None
        try:
            tracker = original(self, value)
            return tracker
        finally:
            with noting() as attempt:
                _note_built(attempt, source, value, tracker)

    return __call__


def _note_built(attempt: Attempt, source: Any, value: Any, tracker: Any) -> None:
    kind = type(tracker)
    if "Lazy" in kind.__name__:
        return
    # A value that Dynamo has declined has no tracker, and has broken the graph.
    is_whole = tracker is not None and cover_of(kind) is Cover.WHOLE
    if is_whole or source not in attempt.reads:
        attempt.reads[source] = Read(is_whole, value, attempt.place())
    if type(value) is types.FunctionType:  # The code may call it by another name.
        attempt.names.add(value.__name__)
    if issubclass(type(value), torch.nn.Module) and "_initialize_hook" in vars(value):
        raise UncacheableTrace(BypassReason.LAZY_MODULE, f"Dynamo initialises {source.name}")
    is_a_stream = name_of(kind).endswith("Stream") and "CurrentStream" not in type(source).__name__
    is_placed = distributed.is_group_or_mesh(value) or distributed.is_placement(value)
    if is_a_stream or (name_of(kind) in _OPAQUE and not is_placed):
        raise UncacheableTrace(
            BypassReason.OPAQUE_OBJECT, f"{source.name} is a {type(value).__qualname__}"
        )


def _noting_sourceless(original: Any) -> Any:
    def create(tx: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if type(value) in (list, dict, set) and (recording := current.get()):
            recording.attempt.copied.append(value)
        return original(tx, value, *args, **kwargs)

    return create


def _noting_lookups(original: Any) -> Any:
    def look_up(self: Any, tx: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
        if (recording := current.get()) is None:
            return original(self, tx, name, *args, **kwargs)
        before, found, is_declined = recording.code_so_far(), None, False
        try:
            found = original(self, tx, name, *args, **kwargs)
            return found
        except torch._dynamo.exc.Unsupported:
            is_declined = True
            raise
        finally:
            with noting() as attempt:
                ask = _question_for(self, name, found)
                # Dynamo goes on to read the attribute of a constant itself.
                is_a_constant = issubclass(type(trackers.real_value(self)), type | types.ModuleType)
                is_plain = recording.code_so_far() == before and (is_a_constant or not is_declined)
                _note_lookup(attempt, self, name, ask if is_plain else None)

    return look_up


def _noting_presence(original: Any) -> Any:
    def call_obj_hasattr(self: Any, tx: Any, name: Any) -> Any:
        if (recording := current.get()) is None:
            return original(self, tx, name)
        before = recording.code_so_far()
        found = original(self, tx, name)
        with noting() as attempt:
            _note_lookup(
                attempt, self, name, hasattr if recording.code_so_far() == before else None
            )
        return found

    return call_obj_hasattr


def _question_for(owner: Any, name: str, found: Any) -> Any:
    """The function that repeats a lookup, unless its result has a source to be described by."""
    if name in _LINES and name_of(type(owner)) in ("Traceback", "FrameSummary", "Frame"):
        raise UncacheableTrace(BypassReason.CONSTANT_RESULT, f"it reads a traceback's {name}")
    if name == "__hash__" and trackers.is_constant(owner):
        raise UncacheableTrace(BypassReason.CONSTANT_RESULT, "it takes the hash of a constant")
    if found is None:
        return hasattr
    if name == "__dict__":
        return questions.names_in
    if found.source is not None:
        return None
    # A tensor's sizes may be dynamic, and have guards.
    has_items = trackers.items_of(found) is not None and name != "shape"
    is_real = (
        trackers.real_value(found) is not UNKNOWN and cover_of(type(found)) is not Cover.DERIVED
    )
    return getattr if is_real or has_items else None


def _note_lookup(attempt: Attempt, owner: Any, name: Any, ask: Any) -> None:
    if type(name) is not str:
        return
    attempt.names.add(name)
    if ask is None or trackers.is_new(owner):
        return
    if attempt.output.side_effects.has_pending_mutation_of_attr(owner, name):
        return
    subject = trackers.real_value(owner)
    if subject is UNKNOWN and owner.is_tensor():
        subject = owner.source or UNKNOWN
    if subject is not UNKNOWN and type(subject) not in ATOMS:
        arguments = (subject,) if ask is questions.names_in else (subject, name)
        attempt.ask(Repeat(ask, arguments))


def _stamp_out_subgraph(original: Any, tx: Any, fingerprint: Any, cached: Any) -> Any:
    """Notes that Dynamo takes one use of a region for another, since it leaves no guards then."""
    with noting() as attempt:
        pairs = zip(cached.arg_sources, fingerprint.arg_sources, strict=False)
        moved = {old: new for old, new in pairs if old and new and old != new}
        attempt.reused.append(moved)
    return original(tx, fingerprint, cached)


@dataclasses.dataclass
class Wrapped:
    """The values of a trace that its guards do not lead to, or do not compare."""

    reads: dict[Any, bool] = dataclasses.field(default_factory=dict)  # Whether each is whole.
    shapes: dict[Any, None] = dataclasses.field(default_factory=dict)  # These lead to tensors.
    # No source leads to these. Each must be among the described objects, if it is the program's.
    loose: list[tuple[Any, Depth]] = dataclasses.field(default_factory=list)
    places: dict[Any, str] = dataclasses.field(default_factory=dict)  # By source.
    modules: set[str] = dataclasses.field(default_factory=set)


def collect(recording: Recording, known_globals: Collection[str]) -> Wrapped:
    attempt, values, wrapped = recording.attempt, guards.Values(recording.frame), Wrapped()
    for each in (attempt, *recording.earlier):
        for source, read in _reads_of(each):
            wrapped.places.setdefault(source, read.place)
            if can_be_read(source, known_globals) and _leads_to(values, source, read.value):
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


def is_the_programs(obj: object) -> bool:
    """A function or a class that the traced code defines is a part of that code."""
    kind = type(obj)
    if kind in (list, dict, set, tuple):
        return False
    return not is_library(obj.__name__) if kind is types.ModuleType else has_user_code(obj)  # type: ignore[attr-defined]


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


def can_be_read(source: Any, known_globals: Collection[str]) -> bool:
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


_METHODS = (types.MethodType, staticmethod, classmethod, property)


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


PATCHES += [
    Patch(
        "torch._dynamo.variables:invoke_subgraph.stamp_out_subgraph",
        "Notes that Dynamo reuses a region.",
    ),
    Patch("torch._dynamo.variables:VariableTracker.__init__", "Notes each tracker of a trace."),
    Patch("torch._dynamo.variables.builder:VariableBuilder.__call__", "Notes each source."),
    Patch("torch._dynamo.variables.builder:SourcelessBuilder.create", "Notes what has no source."),
    Patch(
        "torch._dynamo.variables:VariableTracker.call_obj_hasattr",
        "Notes each lookup of an attribute, in every class that has a method for one.",
    ),
]
