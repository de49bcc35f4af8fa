"""Dynamo's rewritten bytecode, taken apart for storing and fitted to the reader's own source."""

import dataclasses
import dis
import marshal
import sys
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

import torch

from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.traces import addresses, pickling
from cachekit_plugins.traces.description import Description
from cachekit_plugins.traces.frame import Frame
from cachekit_plugins.traces.generated_globals import GeneratedGlobal
from cachekit_plugins.traces.objects import stable_name
from cachekit_plugins.traces.recording import Recording
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace

_LITERALS = (type(None), bool, int, float, str, bytes, tuple)


@dataclasses.dataclass
class Bytecode:
    """Rewritten bytecode in its stored form."""

    skeleton: bytes  # This is the code without its constants and names.
    parts: bytes  # These are the constants, the names and the globals that Dynamo made.
    resumes: bytes  # Dynamo generates each resume function from these arguments.
    lines: list[int | None]  # These are the original code's lines in the writer's source.


def _lines_of(code: CodeType) -> list[int | None]:
    by_unit = [line for start, end, line in code.co_lines() for _ in range(start, end, 2)]
    return [code.co_firstlineno, *by_unit]


def _globals_of(module: object) -> object:
    return getattr(sys.modules.get(str(module)), "__dict__", None)


def serialize(
    recording: Recording,
    code: CodeType,
    made: Mapping[str, GeneratedGlobal],
    description: Description,
) -> Bytecode:
    frame, attempt = recording.frame, recording.attempt
    added = frame.globals.keys() - recording.globals_before - made.keys() - attempt.imports.keys()
    loaded = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    if unknown := sorted(added & loaded):
        raise UncacheableTrace(
            SkipReason.UNPORTABLE_GLOBAL,
            f"its bytecode refers to a {stable_name(frame.globals[unknown[0]])} of this process",
        )
    names = {name: number for number, name in enumerate(made)}
    resumes = {address: number for number, address in enumerate(attempt.resumes)}
    described = {
        id(obj): number
        for number, obj in enumerate(description.objects)
        if id(obj) in attempt.addresses
    }

    def refer(obj: Any) -> pickling.Reference | None:
        if type(obj) is str and obj in names:
            return "name", names[obj]
        if type(obj) is int and obj in described:
            return "address", described[obj]
        if type(obj) in _LITERALS:
            addresses.require_absent(attempt.addresses, obj, "its code")
            return None
        if id(obj) in resumes:
            return "resume", resumes[id(obj)]
        if type(obj) is CodeType and code_digest(obj) in description.codes:
            return "code", code_digest(obj).encode()
        if obj is frame.globals:
            return "globals", None
        if type(obj) is dict and _globals_of(obj.get("__name__")) is obj:
            return "globals", obj["__name__"].encode()
        number = description.number_of(obj)
        return None if number is None else ("object", number)

    for constant in code.co_consts:
        # A mutable constant has an identity, which a reader's copy would lack.
        if type(constant) in (dict, list, set) and refer(constant) is None:
            raise UncacheableTrace(
                SkipReason.OPAQUE_OBJECT, f"its code holds a {type(constant).__name__}"
            )
    parts = (code.co_consts, code.co_names, [generated.value for generated in made.values()])
    arguments = [arguments for _, arguments in attempt.resumes.values()]
    return Bytecode(
        marshal.dumps(code.replace(co_consts=(), co_names=(), co_filename="")),
        pickling.dumps(parts, refer, SkipReason.UNPORTABLE_GLOBAL),
        pickling.dumps(arguments, refer, SkipReason.UNPORTABLE_GLOBAL),
        _lines_of(frame.code),
    )


def deserialize(
    stored: Bytecode, frame: Frame, names: Sequence[str], description: Description
) -> tuple[CodeType, list[Any]]:
    """The code, and a value for each of the made globals `names`."""
    original = frame.code
    moved = dict(zip(stored.lines, _lines_of(original), strict=True))
    resumes: list[CodeType] = []

    def resolve(kind: str, which: Any) -> object:
        if kind == "globals":
            return frame.globals if which is None else vars(sys.modules[which.decode()])
        if kind == "address":
            return id(description.objects[which])
        if kind == "code":
            return description.codes[which.decode()]
        return {"name": names, "resume": resumes, "object": description.objects}[kind][which]

    # Dynamo generates the resume functions, so that it knows them when it meets their graph breaks.
    generate = torch._dynamo.resume_execution.ContinueExecutionCache.lookup
    for line, *arguments in pickling.loads(stored.resumes, resolve):
        resumes.append(generate(original, moved.get(line, original.co_firstlineno), *arguments))
    constants, all_names, values = pickling.loads(stored.parts, resolve)
    code = marshal.loads(stored.skeleton).replace(
        co_consts=tuple(range(len(constants))),
        co_names=all_names,
        co_filename=original.co_filename,
        co_name=original.co_name,
    )
    if hasattr(original, "co_qualname"):
        code = code.replace(co_qualname=original.co_qualname)
    # Dynamo hashes the code that it transforms, and a constant may be a dict.
    code = _with_lines(code, moved, original.co_firstlineno)
    return code.replace(co_consts=tuple(constants[place] for place in code.co_consts)), values


def _with_lines(code: CodeType, moved: Mapping[Any, Any], first: int) -> CodeType:
    """Renumber the lines, so that a traceback points into the reader's source."""
    shift = first - code.co_firstlineno
    if all(new == old + shift for old, new in moved.items() if old and new):
        return code.replace(co_firstlineno=first)

    def move(instructions: list[Any], options: dict[str, Any]) -> None:
        options["co_firstlineno"] = first
        for instruction in instructions:
            instruction.starts_line = instruction.starts_line and (
                moved.get(instruction.starts_line) or first
            )
            if instruction.positions and instruction.positions.lineno:
                start = moved.get(instruction.positions.lineno) or first
                end = max(start, moved.get(instruction.positions.end_lineno) or start)
                instruction.positions = instruction.positions._replace(lineno=start, end_lineno=end)

    transformed: CodeType = torch._dynamo.bytecode_transformation.transform_code_object(code, move)[
        0
    ]
    return transformed
