"""Notes whether the traced code could tell the current GPU from another.

It may take a tensor's device, be given one, pass that on and compare it. Anything else ties the
trace to its writer's index.
"""

import re
import sys
import traceback
from collections.abc import Iterator, Set
from types import SimpleNamespace
from typing import Any

import torch

from cachekit import Seams
from cachekit_plugins.common import gpu_text
from cachekit_plugins.fingerprints.instances import is_device_properties
from cachekit_plugins.traces import trackers
from cachekit_plugins.traces.objects import is_a_gpu
from cachekit_plugins.traces.recording import Attempt, current
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace
from cachekit_plugins.traces.variable_kinds import name_of

_DEPTH = 4
_OF_ONE_CARD = frozenset(("uuid", "pci_bus_id", "pci_device_id", "pci_domain_id"))
_HOLDS_AN_INDEX = re.compile(r"Stream|Device(?!Mesh)")  # These are the names of trackers.


def attach(seams: Seams) -> None:
    """Patch the trackers. Only a process that traces needs this."""
    constant = torch._dynamo.variables.ConstantVariable
    trackers.replace_in_each(seams, [constant], "__init__", _noting_constants)
    source = torch._dynamo.source.CurrentStreamSource
    trackers.replace_in_each(seams, [source], "reconstruct", _keeping_the_device_whole)


def _keeping_the_device_whole(original: Any) -> Any:
    """Dynamo's bytecode fetches the current stream with `torch.device("cuda", 1)`.

    A reader could not tell that number from others. So it gets `torch.device(device)` instead, with
    a constant that can be replaced.
    """

    def reconstruct(self: Any, codegen: Any) -> None:
        if current.get():
            self = SimpleNamespace(device=SimpleNamespace(type=self.device, index=None))
        original(self, codegen)

    return reconstruct


def may_know_the_index(attempt: Attempt) -> bool:
    return attempt.names_a_gpu or any(_HOLDS_AN_INDEX.search(name_of(it)) for it in attempt.kinds)


def require_no_card(attempt: Attempt, names: Set[str]) -> None:
    """A reader compares the properties of a GPU by its model, and has another card."""
    if attempt.has_gpu_properties and (field := min(names & _OF_ONE_CARD, default=None)):
        raise UncacheableTrace(
            SkipReason.CONSTANT_RESULT,
            f"it may read the {field} of a GPU",
            "Read that outside the compiled function",
        )


def _noting_constants(original: Any) -> Any:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        value = vars(self).get("value")
        is_noted = type(value) in (str, torch.device) or is_device_properties(value)
        if is_noted and (recording := current.get()):
            _note_constant(recording.attempt, self, value)

    return __init__


def _note_constant(attempt: Attempt, tracker: Any, value: Any) -> None:
    if type(value) is str:
        attempt.names_a_gpu |= gpu_text.has_an_index(value)
        attempt.names.update(["uuid"] if "uuid=" in value else ())  # It is their text.
    elif is_device_properties(value):
        attempt.has_gpu_properties = True
    elif is_a_gpu(value) and id(value) not in attempt.given_devices:
        attempt.given_devices[id(value)] = value
        attempt.names_a_gpu |= tracker.source is None and not _comes_from_a_tensor()


def _comes_from_a_tensor() -> bool:
    callers = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "method_attr_device" for frame, _ in callers)


def note_instruction(attempt: Attempt, instruction: Any, stack: Any) -> None:
    """It is about to read an attribute, or to match a pattern."""
    operands = stack[-3:] if instruction.opname == "MATCH_CLASS" else stack[-1:]
    if instruction.argval != "type":
        attempt.names_a_gpu |= any(is_a_gpu(trackers.upcoming_value(it)) for it in operands)


def note_fold(attempt: Attempt, callee: Any, result: Any, arguments: Any) -> None:
    """Dynamo has worked a call out by itself. `arguments` may hold trackers at any depth."""
    if result is None or not attempt.given_devices:
        return
    value = trackers.real_value(result)
    is_harmless = value is None or type(value) in (bool, torch.device)
    if is_harmless or (type(value) is str and value == "cuda"):
        return
    if is_a_gpu(trackers.real_value(callee)):
        attempt.names_a_gpu = True
    elif trackers.is_constant(result) or type(value) is int:
        reads_items = type(value) is str or trackers.real_value(callee) is hash
        operands = _values_in(arguments, _DEPTH if reads_items else 0)
        attempt.names_a_gpu |= any(map(is_a_gpu, operands))


def _values_in(operand: Any, depth: int) -> Iterator[Any]:
    if type(operand) in (list, tuple, dict):
        for item in operand.values() if type(operand) is dict else operand:
            yield from _values_in(item, depth)
    elif isinstance(operand, torch._dynamo.variables.VariableTracker):
        yield trackers.upcoming_value(operand)
        if depth:
            yield from _values_in(trackers.items_of(operand), depth - 1)
