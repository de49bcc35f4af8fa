"""Notes the calls and operators that Dynamo folds into constants, by running them itself.

A fold is accepted if it is asked again, or its operands are described whole, or it is listed here
as one that reads only what is guarded. Any other refuses the frame.
"""

import collections
import contextlib
import functools
import importlib.util
import itertools
import operator
import re
import sys
import traceback
import types
from typing import Any

import torch

from cachekit import Patch, Patches, Seams
from cachekit_plugins.fingerprints.libraries import is_library
from cachekit_plugins.traces import questions, trackers
from cachekit_plugins.traces.bypass import BypassReason, UncacheableTrace
from cachekit_plugins.traces.objects import ATOMS, DESCRIBED_PROPERTIES, is_a_namespace
from cachekit_plugins.traces.questions import Repeat
from cachekit_plugins.traces.recording import Attempt, Question, current, noting
from cachekit_plugins.traces.set_order import has_the_same_hash_everywhere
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
# These look only at the identity or the class of an argument, or are lookups of their own.
_BLIND = frozenset("type callable getattr hasattr setattr len next".split())  # noqa: SIM905
_SHOW_ALL = frozenset("str repr ascii format mod FORMAT CONVERT".split())  # noqa: SIM905
_COMPARE = frozenset("eq ne contains COMPARE CONTAINS".split())  # noqa: SIM905
_ORDER = frozenset("lt le gt ge min max sorted sum ORDER".split())  # noqa: SIM905
_TAKE_ADDRESSES = _COMPARE | {"getitem", "setitem", "delitem", "IS_OP", "is_", "is_not"}
_SORTS = re.compile("sort|min_max")
_OF_THIS_PROCESS = re.compile(r" at 0x[0-9a-f]{6}|<module '.*' from ")
_OPERATORS = re.compile(
    r"IMPORT_NAME|IS_OP|COMPARE|CONTAINS|BINARY|FORMAT|CONVERT|INPLACE"
    r"|(?P<truth>\w*IF_(TRUE|FALSE)|TO_BOOL|UNARY_NOT)"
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
        (traced, ran), result = recording.code_so_far(), None
        try:
            result = original(self, tx, *args, **kwargs)
            return result
        finally:
            with noting() as attempt:
                folded = result if len(attempt.codes) == traced else None
                attempt.has_just_run_code = recording.watch.count > ran
                note(attempt, self, folded, *args, *kwargs.values())

    return call


def _noting_operators(original: Any) -> Any:
    def step(self: Any) -> Any:
        recording, at = current.get(), self.instruction_pointer
        found = recording and at is not None and _OPERATORS.match(self.instructions[at].opname)
        if not (recording and found):
            return original(self)
        instruction, traced, before = (
            self.instructions[at],
            len(recording.attempt.codes),
            self.stack[:],
        )
        if found["truth"]:
            with noting() as attempt:
                _note_truth(attempt, before[-1])
            return original(self)
        goes_on = False
        try:
            goes_on = original(self)
            return goes_on
        finally:
            with noting() as attempt:
                if found[0] == "IMPORT_NAME":
                    _note_import(attempt, instruction.argval, before[-2], self.f_globals)
                elif len(attempt.codes) == traced:
                    result = self.stack[-1] if goes_on and self.stack else None
                    _note_operator(attempt, found[0], instruction, result, before)

    return step


def _note_import(attempt: Attempt, name: str, level: Any, scope: dict[str, Any]) -> None:
    """An import that fails breaks the graph, and may well work in another process."""
    name = importlib.util.resolve_name("." * level.value + name, scope.get("__package__"))
    question = Question("importlib.util", "find_spec", (name,), ())
    if name not in sys.modules and question not in attempt.questions:
        attempt.questions.append(question)


def _note_operator(attempt: Attempt, name: str, instruction: Any, result: Any, stack: Any) -> None:
    is_unary = instruction.opname in ("FORMAT_SIMPLE", "CONVERT_VALUE") or (
        instruction.opname == "FORMAT_VALUE" and not instruction.arg & 4
    )
    operands = stack[-1:] if is_unary else stack[-2:]
    first, last = (trackers.real_value(operands[end]) for end in (0, -1))
    if instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]":
        read = attempt.reads.get(operands[0].source)
        # The keys of a namespace are not described, and a lookup that fails has no guard.
        if (
            read
            and type(read.value) is dict
            and type(last) is str
            and is_a_namespace(read.value, dict)
        ):
            attempt.ask(Repeat(operator.contains, (operands[0].source, last)))
        name = "getitem"
    elif name == "COMPARE" and instruction.argval not in ("==", "!="):
        name = "ORDER"
    elif name == "BINARY" and type(first) is str:
        name = "mod"
    _note_operands(attempt, name, result, operands)


def _note_operands(attempt: Attempt, name: str, result: Any, operands: Any) -> None:
    values = list(map(trackers.real_value, operands))
    if name not in _TAKE_ADDRESSES and attempt.addresses:
        inner = [item for it in operands for item in trackers.items_of(it) or () if name in _ORDER]
        numbers = (it for it in (*values, *map(trackers.real_value, inner)) if type(it) is int)
        if not attempt.addresses.isdisjoint(numbers):
            raise _address_escapes()
    if not _is_a_value(result):
        return
    if name in ("IS_OP", "is_", "is_not"):
        _require_settled_identity(*values)
        return
    text = trackers.real_value(result)
    if name in _SHOW_ALL and type(text) is str and _OF_THIS_PROCESS.search(text):
        raise UncacheableTrace(
            BypassReason.CONSTANT_RESULT, "it turns an address or a module's path into text"
        )
    depth = 4 if name in _SHOW_ALL or name in _COMPARE or name in _ORDER else 0
    for operand in operands if trackers.is_constant(result) else ():
        for obj in trackers.objects_in(operand, depth):
            is_by_identity = type(obj).__eq__ is object.__eq__  # type: ignore[comparison-overlap]
            has_sources = isinstance(obj, _CONTAINERS) and name not in _SHOW_ALL
            if not (has_sources or (name in _COMPARE and is_by_identity)):
                attempt.folded[id(obj)] = obj


def _address_escapes() -> UncacheableTrace:
    return UncacheableTrace(
        BypassReason.CONSTANT_RESULT, "it computes with a result of id() or hash()"
    )


def _require_settled_identity(one: Any, other: Any) -> None:
    """Whether two equal strings or numbers are one object is an accident of the process."""
    is_shared = type(one) is int and -5 <= one <= 256
    if type(one) is type(other) in (str, bytes, float, int) and one == other and not is_shared:
        raise UncacheableTrace(
            BypassReason.CONSTANT_RESULT, "it compares equal values with `is`", "Use =="
        )


def _note_address(attempt: Attempt, name: str, subject: Any, result: Any) -> None:
    """It may be a key, and be compared for equality. A sort compares its keys out of sight."""
    with contextlib.suppress(LookupError):
        if name == "hash" and has_the_same_hash_everywhere(trackers.plain_value(subject)):
            return
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    if any(map(_SORTS.search, itertools.takewhile("_compile".__ne__, callers))):
        raise _address_escapes()
    attempt.addresses.add(trackers.real_value(result))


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
    if name in ("id", "hash"):
        _note_address(attempt, name, args[0], result)
    elif name in ("isinstance", "issubclass"):
        _note_membership(attempt, function, *args)
    elif function is dir:
        _ask_again(attempt, questions.listed_by_dir, args, kwargs)
    elif function is str.format:
        _note_format(attempt, result, args, kwargs)
    elif name not in _BLIND:
        _note_operands(attempt, name, result, [*args, *kwargs.values()])


def _note_text(attempt: Attempt, text: Any, result: Any, name: str, args: Any, kwargs: Any) -> None:
    if name == "format":
        _note_format(attempt, result, [text, *args], kwargs)
    elif name in ("format_map", "__mod__"):
        _note_operands(attempt, "format", result, [*args, *kwargs.values()])


def _note_format(attempt: Attempt, result: Any, args: Any, kwargs: Any) -> None:
    """A field such as `{0.scale}` reads an attribute, of which Dynamo knows nothing."""
    if _is_a_value(result):
        is_asked = _ask_again(attempt, str.format, args, kwargs)
        _note_operands(attempt, "format", result, () if is_asked else [*args, *kwargs.values()])


def _ask_again(attempt: Attempt, function: Any, args: Any, kwargs: Any) -> bool:
    if attempt.has_just_run_code:  # It may count its calls. What it reads is described.
        return False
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
        elif type(cls) is not type and attempt.has_just_run_code:
            attempt.names.update(("__annotations__", *getattr(cls, "__annotations__", ())))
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
    is_a_getter = _GETTER.search(name) and module.partition(".")[0] in ("torch", "importlib", "sys")
    # `inspect` asks for the recursion limit, only to bound a loop.
    is_a_getter = is_a_getter or (name == "getrecursionlimit" and attempt.is_in_the_programs_code())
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
