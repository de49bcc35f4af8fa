"""Notes every value that Dynamo wraps and every attribute that it looks up, guarded or not."""

import importlib.util
import types
from typing import Any

import torch

from cachekit import Patch, Patches, Seams
from cachekit_plugins.fingerprints import distributed
from cachekit_plugins.traces import questions, trackers
from cachekit_plugins.traces.objects import ATOMS
from cachekit_plugins.traces.questions import Repeat
from cachekit_plugins.traces.recording import Attempt, Read, current, noting
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace
from cachekit_plugins.traces.trackers import UNKNOWN
from cachekit_plugins.traces.variable_kinds import Cover, cover_of, name_of

PATCHES = Patches()
_REGIONS = "torch._dynamo.variables.invoke_subgraph"
_LOOKUPS = ("var_getattr", "tp_getattro_impl", "getattro_impl")
_HOLD_NOTHING = ("Null", "Constant", "Cell", "Tuple", "List", "ConstDict", "Tensor")
_OPAQUE = ("CustomClassObject", "TorchScriptObject")
_LINES = ("tb_lineno", "tb_lasti", "lineno", "filename", "line", "f_lineno", "f_code")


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
    is_whole |= name_of(kind) == "UserDefinedObject" and _is_a_native_key(value)
    if is_whole or source not in attempt.reads:
        attempt.reads[source] = Read(is_whole, value, attempt.place())
    if type(value) is types.FunctionType:  # The code may call it by another name.
        attempt.names.add(value.__name__)
    if issubclass(type(value), torch.nn.Module) and "_initialize_hook" in vars(value):
        raise UncacheableTrace(SkipReason.LAZY_MODULE, f"Dynamo initialises {source.name}")
    is_a_stream = name_of(kind).endswith("Stream") and "CurrentStream" not in type(source).__name__
    is_placed = distributed.is_group_or_mesh(value) or distributed.is_placement(value)
    if is_a_stream or (name_of(kind) in _OPAQUE and not is_placed):
        raise UncacheableTrace(
            SkipReason.OPAQUE_OBJECT, f"{source.name} is a {type(value).__qualname__}"
        )


def _is_a_native_key(value: Any) -> bool:
    """Dynamo's own dicts and sets hash and compare such an object, where nothing can notice it."""
    method = type(value).__hash__
    return type(method) is types.WrapperDescriptorType and method is not object.__hash__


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
        raise UncacheableTrace(SkipReason.CONSTANT_RESULT, f"it reads a traceback's {name}")
    if name == "__hash__" and trackers.is_constant(owner):
        raise UncacheableTrace(SkipReason.CONSTANT_RESULT, "it takes the hash of a constant")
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


if importlib.util.find_spec(_REGIONS):  # Older releases trace each use of a region.
    PATCHES.wrap(f"{_REGIONS}:stamp_out_subgraph")(_stamp_out_subgraph)

PATCHES += [
    Patch("torch._dynamo.variables:VariableTracker.__init__", "Notes each tracker of a trace."),
    Patch("torch._dynamo.variables.builder:VariableBuilder.__call__", "Notes each source."),
    Patch("torch._dynamo.variables.builder:SourcelessBuilder.create", "Notes what has no source."),
    Patch(
        "torch._dynamo.variables:VariableTracker.call_obj_hasattr",
        "Notes each lookup of an attribute, in every class that has a method for one.",
    ),
]
