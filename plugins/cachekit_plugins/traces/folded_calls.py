"""Notes the calls and operators that Dynamo folds into constants, by running them itself.

A fold is accepted if it is asked again, or its operands are described whole, or it is listed here
as one that reads only what is guarded. Any other refuses the frame.
"""

import collections
import functools
import re
import sys
import types
from typing import Any

import torch

from cachekit import Patch, Patches, Seams
from cachekit_plugins.fingerprints.libraries import is_library
from cachekit_plugins.traces import questions, trackers
from cachekit_plugins.traces.bypass import BypassReason, UncacheableTrace
from cachekit_plugins.traces.objects import ATOMS, DESCRIBED_PROPERTIES
from cachekit_plugins.traces.questions import Repeat
from cachekit_plugins.traces.recording import Attempt, Question, current, noting
from cachekit_plugins.traces.variable_kinds import name_of

PATCHES = Patches()
_GETTER = re.compile(r"(^|_)(get|is|has|are|current|count|enabled|version|find|tls|len)(_|$)")
# These read only their arguments, or state that is guarded. Dynamo adds guards on the sizes.
_SELF_CONTAINED = re.compile(
    r"""
    (math|cmath|_?operator|re|itertools|_?functools|_?collections|builtins|_?heapq|_?struct)\..*
    | (typing|typing_extensions|copy|dataclasses|inspect|types|enum|optree|numpy)\..*
    | sys\.(intern|getrecursionlimit) | (os|posix)\.fspath
    | torch\.fx\.experimental\.symbolic_shapes\.(guard_|statically_|sym_|has_)\w+
    | torch\.(utils\._(cxx_)?pytree|_prims_common|nn\.modules\.utils|_dynamo\.polyfills)\..*
    | torch\.(_functorch|overrides|_utils|jit|_jit_internal|compiler|distributed|_C\._functorch)\..*
    | torch\.([\w.]*\.)?(
        is_tensor | is_floating_point | is_complex | numel | promote_types | result_type | can_cast
        | sym_\w+ | _?shape_as_tensor | is_same_size | _assert | _check\w* | broadcast_shapes
        | _?has_torch_function\w* | autocast_(in|de)crement_nesting | _?(maybe_)?exchange_device
        | can_use_\w+_attention | is_acceptable | _is_cow_tensor | _?(enter|exit)_dual_level
        | _group_tensors_by_device_and_dtype | __\w+__
    )(\.\w+)?
    """,
    re.VERBOSE,
)
_GUARDED_METHODS = frozenset(
    """size stride dim ndimension numel nelement is_contiguous is_floating_point is_complex
    is_signed element_size type get_device has_names is_neg is_conj item tolist __len__ __bool__
    __int__ __float__ __index__ __contains__ __eq__ __ne__ __hash__ __getattribute__""".split()  # noqa: SIM905
)
_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
_ASKED_AGAIN = {dir: questions.listed_by_dir, str.format: str.format}
# These look only at the identity or the class of an argument, or are lookups of their own.
_BLIND = frozenset("id hash type callable getattr hasattr setattr len next".split())  # noqa: SIM905
_SHOW_ALL = frozenset("str repr ascii format mod FORMAT CONVERT".split())  # noqa: SIM905
_COMPARE = frozenset("eq ne contains COMPARE CONTAINS".split())  # noqa: SIM905
_OPERATORS = re.compile(
    r"IS_OP|COMPARE|CONTAINS|BINARY|FORMAT|CONVERT|INPLACE|(?P<truth>\w*IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT)"
)


def attach(seams: Seams) -> None:
    """Patch the trackers. Only a process that traces needs this."""
    kinds = trackers.classes()
    builtins = [
        kind for kind in kinds if name_of(kind).endswith("Builtin") or name_of(kind) == "Type"
    ]
    functions = ("TorchInGraphFunction", "SkipFunction", "PolyfilledFunction")
    for chosen, name, note in (
        (builtins, "call_function", _note_builtin),
        ([kind for kind in kinds if name_of(kind) in functions], "call_function", _note_function),
        ([kind for kind in kinds if name_of(kind) == "Tensor"], "call_method", _note_tensor_method),
        ([kind for kind in kinds if name_of(kind).endswith("Constant")], "call_method", _note_text),
    ):
        trackers.replace_in_each(seams, chosen, name, functools.partial(_noting, note))
    translator = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    trackers.replace_in_each(seams, [translator], "step", _noting_operators)


def _noting(note: Any, original: Any) -> Any:
    """`note` is given the result, unless that has come from traced code."""

    def call(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if (recording := current.get()) is None:
            return original(self, tx, *args, **kwargs)
        traced, result = len(recording.attempt.codes), None
        try:
            result = original(self, tx, *args, **kwargs)
            return result
        finally:
            with noting() as attempt:
                folded = result if len(attempt.codes) == traced else None
                note(attempt, self, folded, *args, *kwargs.values())

    return call


def _noting_operators(original: Any) -> Any:
    def step(self: Any) -> Any:
        recording, at = current.get(), self.instruction_pointer
        operator = recording and at is not None and _OPERATORS.match(self.instructions[at].opname)
        if not (recording and operator):
            return original(self)
        if operator["truth"]:
            with noting() as attempt:
                _note_truth(attempt, self.stack[-1])
            return original(self)
        traced, before = len(recording.attempt.codes), self.stack[:]
        goes_on = original(self)
        with noting() as attempt:
            if goes_on and self.stack and len(attempt.codes) == traced:
                operands = before[len(self.stack) - 1 :]
                is_text = operands and type(trackers.real_value(operands[0])) is str
                name = "mod" if is_text and operator[0] == "BINARY" else operator[0]
                _note_operands(attempt, name, self.stack[-1], operands)
        return goes_on

    return step


def _note_operands(attempt: Attempt, name: str, result: Any, operands: Any) -> None:
    if not _is_a_value(result):
        return
    values = list(map(trackers.real_value, operands))
    if name in ("IS_OP", "is_", "is_not"):
        # Whether two equal strings are one object is an accident of the process.
        is_twice = len(values) == 2 and type(values[0]) is type(values[1]) in (str, bytes, float)
        if is_twice and values[0] == values[1]:
            raise UncacheableTrace(
                BypassReason.CONSTANT_RESULT, "it compares equal values with `is`", "Use =="
            )
        return
    if name not in _COMPARE and any(type(it) is int and it in attempt.addresses for it in values):
        raise UncacheableTrace(BypassReason.CONSTANT_RESULT, "it computes with a result of id()")
    depth = 4 if name in _SHOW_ALL or name in _COMPARE else 0
    for operand in operands if trackers.is_constant(result) else ():
        for obj in trackers.objects_in(operand, depth):
            is_by_identity = type(obj).__eq__ is object.__eq__  # type: ignore[comparison-overlap]
            has_sources = isinstance(obj, _CONTAINERS) and name not in _SHOW_ALL
            if not (has_sources or (name in _COMPARE and is_by_identity)):
                attempt.folded[id(obj)] = obj


def _note_truth(attempt: Attempt, operand: Any) -> None:
    """A class that is written in C decides this without a call that could be noticed."""
    for obj in trackers.objects_in(operand, 0):
        methods = (getattr(type(obj), name, None) for name in ("__bool__", "__len__"))
        is_native = any(type(method) is types.WrapperDescriptorType for method in methods)
        if is_native and not isinstance(obj, _CONTAINERS):
            attempt.folded[id(obj)] = obj


def _is_a_value(result: Any) -> bool:
    """Whether it has been worked out while tracing, and not merely been fetched."""
    if result is None or result.source is not None:
        return False
    is_a_constant = trackers.is_constant(result) and trackers.real_value(result) is not None
    return is_a_constant or name_of(type(result)) == "FakeId"


def _note_builtin(attempt: Attempt, callee: Any, result: Any, args: Any, kwargs: Any) -> None:
    function = getattr(callee, "fn", None) or callee.as_python_constant()
    name = getattr(function, "__name__", "")
    if result is None:
        return
    if name == "id":
        attempt.calls_id = True
        attempt.addresses.add(trackers.real_value(result))
    elif name in ("isinstance", "issubclass"):
        _note_membership(attempt, function, *args)
    elif function in _ASKED_AGAIN and _ask_again(attempt, _ASKED_AGAIN[function], args, kwargs):
        return
    elif name not in _BLIND:
        _note_operands(attempt, name, result, [*args, *kwargs.values()])


def _note_text(attempt: Attempt, text: Any, result: Any, name: str, args: Any, kwargs: Any) -> None:
    """A field such as `{0.scale}` reads an attribute, of which Dynamo knows nothing."""
    is_a_format = name in ("format", "format_map", "__mod__") and type(text.value) is str
    if not (is_a_format and result is not None and trackers.is_constant(result)):
        return
    if name != "format" or not _ask_again(attempt, str.format, [text, *args], kwargs):
        _note_operands(attempt, "format", result, [*args, *kwargs.values()])


def _ask_again(attempt: Attempt, function: Any, args: Any, kwargs: Any) -> bool:
    try:
        keywords = tuple((word, trackers.plain_value(it)) for word, it in kwargs.items())
        arguments = tuple(map(trackers.plain_value, args))
    except LookupError:
        return False
    leaves = torch.utils._pytree.tree_leaves((arguments, keywords))
    if any(type(leaf) is int and leaf in attempt.addresses for leaf in leaves):
        return False
    if any(type(leaf) not in ATOMS for leaf in leaves):
        attempt.ask(Repeat(function, arguments, keywords))
    return True


def _note_membership(attempt: Attempt, function: Any, subject: Any, classes: Any) -> None:
    """An ABC, a protocol or a metaclass decides this by more than the bases of a class."""
    wanted = [classes.as_python_constant()]  # Dynamo has just asked for that too.
    for cls in wanted:
        if type(cls) is tuple or not issubclass(type(cls), type):
            wanted += cls if type(cls) is tuple else getattr(cls, "__args__", ())
        elif type(cls) is not type:
            value, source = trackers.real_value(subject), trackers.realized(subject).source
            if (
                value is not trackers.UNKNOWN
                and type(value) not in ATOMS
                and not trackers.is_new(subject)
            ):
                attempt.ask(Repeat(function, (value, cls)))
            elif source is not None and subject.is_tensor():
                attempt.ask(Repeat(function, (source, cls)))
            elif function is isinstance:
                attempt.ask(Repeat(issubclass, (subject.python_type(), cls)))


def _note_function(attempt: Attempt, callee: Any, result: Any, args: Any, kwargs: Any) -> None:
    function = callee.as_python_constant()
    name = getattr(function, "__name__", "")
    module = getattr(function, "__module__", None) or getattr(type(function), "__module__", "")
    if type(function) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return  # Dynamo goes on to call the method.
    is_a_getter = _GETTER.search(name) and module.startswith(("torch", "importlib", "sys"))
    if is_a_getter and _ask_by_name(attempt, module, name, args, kwargs):
        return
    if not is_library(module) or _SELF_CONTAINED.fullmatch(f"{module}.{name}"):
        if name not in _BLIND and not module.startswith("torch"):
            _note_operands(attempt, name, result, [*args, *kwargs.values()])
    elif _is_a_value(result) and not name.startswith(("is_", "_is_")):
        raise UncacheableTrace(
            BypassReason.CONSTANT_RESULT, f"Dynamo takes the result of {name}() for a constant"
        )
    elif _is_a_value(result):
        _note_tensor_method(attempt, None, result, name)


def _ask_by_name(attempt: Attempt, module: str, name: str, args: Any, kwargs: Any) -> bool:
    try:
        keywords = tuple((word, trackers.plain_value(it)) for word, it in kwargs.items())
        question = Question(module, name, tuple(map(trackers.plain_value, args)), keywords)
    except LookupError:  # It is about a tensor.
        return False
    if any(type(it) not in ATOMS for it in (*question.arguments, *dict(keywords).values())):
        return False
    if not hasattr(sys.modules.get(module), name):
        raise UncacheableTrace(BypassReason.CONSTANT_RESULT, f"{name}() cannot be asked again")
    if question not in attempt.questions:
        attempt.questions.append(question)
    return True


def _note_tensor_method(attempt: Attempt, _: Any, result: Any, name: str, *__: Any) -> None:
    attempt.names.add(name)
    if _is_a_value(result) and name not in _GUARDED_METHODS and name not in DESCRIBED_PROPERTIES:
        raise UncacheableTrace(
            BypassReason.CONSTANT_RESULT, f"Dynamo takes a tensor's {name}() for a constant"
        )


@PATCHES.wrap("torch._dynamo.variables.functions:invoke_and_store_as_constant")
def _store_as_constant(original: Any, tx: Any, fn: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Notes the call of a function that is marked with `assume_constant_result`."""
    if (recording := current.get()) is None:
        return original(tx, fn, name, args, kwargs)
    answers = []

    def call(*arguments: Any, **keywords: Any) -> Any:
        with recording.watch.paused():
            answers.append(fn(*arguments, **keywords))
        with noting() as attempt:
            if any(map(torch.is_tensor, torch.utils._pytree.tree_leaves((arguments, keywords)))):
                raise UncacheableTrace(
                    BypassReason.CONSTANT_RESULT, f"{name} is assumed constant, and given a tensor"
                )
            repeat = Repeat(fn, arguments, tuple(keywords.items()))
            attempt.constants.append((repeat, answers[0]))
        return answers[0]

    before = set(tx.output.global_scope)
    result = original(tx, call, name, args, kwargs)
    with noting() as attempt:
        for made in tx.output.global_scope.keys() - before:
            if attempt.constants and tx.output.global_scope[made] is answers[0]:
                attempt.constant_names[made] = len(attempt.constants) - 1
    return result


@PATCHES.wrap("torch._dynamo.variables.misc:ComptimeVariable.call_function")
def _comptime(original: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses a callback that runs while Dynamo traces."""
    with noting():
        # `mark_static` adds a guard in this way, and does nothing else.
        if tx.f_code is not torch._dynamo.comptime.comptime.force_static.__code__:
            raise UncacheableTrace(
                BypassReason.CONSTANT_RESULT, "it runs a comptime callback", "Remove the callback"
            )
    return original(self, tx, *args, **kwargs)


PATCHES += [
    Patch(
        "torch._dynamo.variables:BuiltinVariable.call_function",
        "Notes the calls that Dynamo folds, here and for torch's functions and a tensor's methods.",
    ),
    Patch(
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.step",
        "Notes the operators that Dynamo folds.",
    ),
]
