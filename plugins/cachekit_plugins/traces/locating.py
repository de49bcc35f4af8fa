"""Finds among the described objects those that a trace has used without a source.

A reader has its own object under each number, so the numbers are what is stored.
"""

import dataclasses
import enum
import importlib.machinery
import types
from collections.abc import Callable
from typing import Any

from torch._guards import Source

from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.fingerprints.libraries import has_user_code, is_library, is_library_function
from cachekit_plugins.fingerprints.live_objects import HOLDERS, closure_of
from cachekit_plugins.fingerprints.named_attributes import names_in
from cachekit_plugins.fingerprints.real_calls import Call
from cachekit_plugins.traces import pickling, questions
from cachekit_plugins.traces.constant_calls import ConstantCall
from cachekit_plugins.traces.description import Depth, Description
from cachekit_plugins.traces.objects import ATOMS, stable_name
from cachekit_plugins.traces.questions import Repeat
from cachekit_plugins.traces.recording import Recording
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace, place_of

_LOOKUPS = (getattr, hasattr, questions.names_in)
_ATTRIBUTE_HOOKS = ("__getattr__", "__getattribute__")
_REFLECTION = frozenset(
    ("getattr", "vars", "__dict__", "fields", "asdict", "astuple", "attrgetter")
)


@dataclasses.dataclass
class Located:
    """The calls that a reader repeats, and the code that its graph runs untraced."""

    repeats: list[Repeat]
    constants: list[ConstantCall]
    untraced_calls: list[Any]
    subclasses: list[type] = dataclasses.field(default_factory=list)  # Its graph has such tensors.
    # This is what the trace has added to Dynamo's table of Triton kernels.
    kernels: list[Any] = dataclasses.field(default_factory=list)
    argument_sets: int = 0


def calls_to_account_for(recording: Recording) -> list[Call]:
    """The graph's conditions have what ran for its nodes, and the inventory's have the patches."""
    has_a_graph = bool(recording.attempt.graphs)
    return [
        call
        for call in recording.watch.calls.values()
        if not (call.is_in_a_node and has_a_graph) and not recording.observation.has_seen(call.code)
    ]


def deepen(
    description: Description, loose: list[tuple[Any, Depth]], calls: list[Call], run_names: set[str]
) -> list[tuple[int, str]]:
    """Describe each further. One may lead to the next, so this goes on while any is found."""
    waiting = {(id(obj), depth): obj for obj, depth in loose}
    optional: set[tuple[int, Depth]] = set()
    for call in calls:
        # Such a hook is given the name, and what it returns is wrapped from a source.
        reads_any = call.code.co_name not in _ATTRIBUTE_HOOKS and run_names & _REFLECTION
        for obj in call.arguments.values():
            if not hasattr(type(obj), "__torch_function__"):  # A tensor has guards.
                key = (id(obj), Depth.WHOLE if reads_any else Depth.RUN)
                optional.update(() if key in waiting else [key])
                waiting[key] = obj
    done: list[tuple[int, str]] = []
    while found := [key for key, obj in waiting.items() if description.number_of(obj) is not None]:
        for key in found:
            obj, depth = waiting.pop(key), key[1]
            if (number := description.number_if_shallower(obj, depth)) is not None:
                done.append((number, depth.name))
                list(description.lines(stable_name(obj), obj, depth))
    for key, obj in waiting.items():
        if key not in optional:
            _require_known(description, obj)
    return done


def _is_the_programs(obj: Any) -> bool:
    kind = type(obj)
    if kind in (list, dict, set, tuple):
        return False
    return not is_library(obj.__name__) if kind is types.ModuleType else has_user_code(obj)


def _require_known(description: Description, obj: Any) -> None:
    if description.number_of(obj) is not None or not _is_the_programs(obj):
        return
    kind = type(obj)
    if kind in HOLDERS:
        parts = [getattr(obj, name) for name in HOLDERS[kind]]
    elif kind is types.FunctionType and is_library_function(obj):
        parts = list(closure_of(obj).values())
    elif issubclass(kind, enum.Flag):  # It is a combination, which its class has made.
        parts = [kind]
    else:
        name = stable_name(obj).replace(" ", ".")
        refusal = UncacheableTrace(SkipReason.UNCOVERED_CODE, f"no guard leads to {name}")
        raise refusal.at(place_of(obj.__code__) if kind is types.FunctionType else "")
    for part in parts:
        _require_known(description, part)


def require_described(description: Description, calls: list[Call]) -> None:
    functions = (obj for obj in description.objects if type(obj) is types.FunctionType)
    known = {code_digest(function.__code__) for function in functions}
    for call in calls:
        if code_digest(call.code) not in known:
            raise UncacheableTrace(
                SkipReason.UNCOVERED_CODE,
                f"Dynamo runs {call.code.co_name} without tracing it, and no guard leads to it",
            ).at(place_of(call.code))


def names_of_what_ran(recording: Recording, calls: list[Call]) -> set[str]:
    codes = recording.watch.codes.values() if calls else ()
    return {
        name for code in codes for name in (code.co_name, *names_in(code)) if name.isidentifier()
    }


def dumps(
    recording: Recording,
    description: Description,
    refer_to_names: Callable[[Any], pickling.Reference | None],
    can_be_read: Callable[[Any], bool],
) -> bytes:
    def refer(obj: Any) -> pickling.Reference | None:
        number = None if type(obj) in ATOMS else description.number_of(obj)
        return refer_to_names(obj) if number is None else ("object", number)

    attempt, repeats = recording.attempt, []
    for each in (attempt, *recording.earlier):
        for repeat, place in each.repeats.values():
            subject = repeat.arguments[0]
            is_loose = description.number_of(subject) is None and not isinstance(subject, Source)
            try:
                if each is attempt and type(subject) is importlib.machinery.ModuleSpec and is_loose:
                    raise UncacheableTrace(
                        SkipReason.CONSTANT_RESULT, "it looks into a module's spec"
                    )
                # What is not described here is torch's or Python's own, or is made of constants.
                if is_loose and repeat.function in _LOOKUPS:
                    continue
                if (
                    is_loose
                    and repeat.function is issubclass
                    and not has_user_code(repeat.arguments)
                ):
                    continue
                if isinstance(subject, Source) and not can_be_read(subject):
                    continue
                if is_loose or repeat.function not in _LOOKUPS:
                    pickling.dumps(repeat, refer, SkipReason.UNCOVERED_CODE)
            except UncacheableTrace as refusal:
                if each is attempt:
                    raise refusal.at(place) from None
            else:
                repeats.append(repeat)
    untraced = [call for graph in attempt.graphs for call in graph.untraced_calls]
    located = Located(repeats, [repeat for repeat, _ in recording.constants], untraced)
    (old, sets_before), (now, sets) = recording.kernels_before, recording.kernels_after
    located.kernels = [it if refer(it) else None for it in now[len(old) :]]
    located.subclasses = [cls for graph in attempt.graphs for cls in graph.subclasses]
    located.argument_sets = sets - sets_before
    return pickling.dumps(located, refer, SkipReason.FOREIGN_CALL)
