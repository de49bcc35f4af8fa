"""Notes the operators that Dynamo folds, and the imports that it runs, by their instructions."""

import contextlib
import functools
import importlib.util
import operator
import re
import sys
from typing import Any

import torch

from cachekit import Patch, Patches, SeamMismatch, Seams
from cachekit_plugins.traces import gpu_reads, trackers
from cachekit_plugins.traces.objects import is_a_namespace
from cachekit_plugins.traces.operands import note_operands, note_truth
from cachekit_plugins.traces.questions import Repeat
from cachekit_plugins.traces.recording import Attempt, Question, Recording, current, noting
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace

# Dynamo sets this before each instruction. A wrapper around the instruction itself would add a
# frame to each level of the traced code, and Python 3.12 has a limit that cannot be raised.
_HOOK = "current_instruction"
PATCHES = Patches(
    [
        Patch(
            f"torch._dynamo.symbolic_convert:InstructionTranslatorBase.{_HOOK}",
            "Notes the operators that Dynamo folds, and the imports that it runs.",
        )
    ]
)
_READ_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "MATCH_CLASS")
_NOTED = re.compile(
    r"IMPORT_NAME|IS_OP|COMPARE|CONTAINS|BINARY|FORMAT|CONVERT|INPLACE"
    r"|(?P<truth>\w*IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT)"
)


def attach(seams: Seams) -> None:
    translator = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    if _HOOK not in translator.step.__code__.co_names:
        raise SeamMismatch(f"Dynamo's step does not set {_HOOK}")
    seams.set(translator, _HOOK, property(lambda self: vars(self)[_HOOK], _set_instruction))


def _set_instruction(translator: Any, instruction: Any) -> None:
    vars(translator)[_HOOK] = instruction
    recording = current.get()
    if recording and instruction.opname in _READ_ATTRIBUTES:
        gpu_reads.note_instruction(recording.attempt, instruction, translator.stack)
    is_noted = recording and (recording.attempt.unfinished or _NOTED.match(instruction.opname))
    if recording and is_noted and sys._getframe(1).f_code.co_name == "step":
        with noting():
            _note(recording, translator, instruction)


def _note(recording: Recording, translator: Any, instruction: Any) -> None:
    attempt, stack = recording.attempt, translator.stack
    unfinished, attempt.unfinished = attempt.unfinished, None
    # If the translator has changed, Dynamo is inlining the operator's method and has folded
    # nothing.
    if unfinished and unfinished[0] is translator and stack:
        unfinished[1](stack[-1])
    if (found := _NOTED.match(instruction.opname)) is None:
        return
    if found["truth"]:
        note_truth(attempt, stack[-1])
    elif found[0] == "IMPORT_NAME":
        relative = "." * stack[-2].value + instruction.argval
        name = importlib.util.resolve_name(relative, translator.f_globals.get("__package__"))
        recording.imported.setdefault(name, attempt.place())
    else:
        attempt.unfinished = (translator, _begin_operator(attempt, found[0], instruction, stack))


def _begin_operator(attempt: Attempt, name: str, instruction: Any, stack: Any) -> Any:
    """Return the function that is to be given its result."""
    is_unary = instruction.opname in ("FORMAT_SIMPLE", "CONVERT_VALUE") or (
        instruction.opname == "FORMAT_VALUE" and not instruction.arg & 4
    )
    operands = stack[-1:] if is_unary else stack[-2:]
    first, last = (trackers.upcoming_value(operands[end]) for end in (0, -1))
    if instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]":
        source = operands[0].source
        mapping = attempt.reads[source].value if source in attempt.reads else first
        # The keys of a namespace are not described, and a lookup that fails has no guard.
        if source and type(mapping) is dict and type(last) is str and is_a_namespace(mapping, dict):
            attempt.ask(Repeat(operator.contains, (source, last)))
        name = "getitem"
    elif name == "COMPARE" and instruction.argval not in ("==", "!="):
        name = "ORDER"
    elif name == "BINARY" and type(first) is str:
        name = "mod"
    return functools.partial(note_operands, attempt, name, operands=operands)


def note_failed_imports(recording: Recording) -> None:
    """An import that fails breaks the graph, and may well work in another process."""
    for name, place in recording.imported.items():
        if sys.modules.get(name) is not None:
            continue
        with contextlib.suppress(ImportError):
            if name in sys.modules or importlib.util.find_spec(name):
                raise UncacheableTrace(
                    SkipReason.CONSTANT_RESULT, f"its import of {name} fails", "Import it outside"
                ).at(place)
        recording.attempt.ask_by_name(Question("importlib.util", "find_spec", (name,), ()))
