"""Notes the calls that Dynamo folds into constants, by running them itself.

A fold is accepted if it is asked again, or its operands are described whole, or it is listed here
as one that reads only what is guarded. Any other refuses the frame.
"""

import functools
import re
import sys
import types
from typing import Any

import torch

from cachekit import Patch, Patches, Seams
from cachekit_plugins.fingerprints.libraries import is_library
from cachekit_plugins.fingerprints.named_attributes import annotated_names
from cachekit_plugins.traces import gpu_reads, questions, trackers
from cachekit_plugins.traces.objects import ATOMS, DESCRIBED_PROPERTIES
from cachekit_plugins.traces.operands import is_a_value, note_address, note_operands
from cachekit_plugins.traces.questions import Repeat
from cachekit_plugins.traces.recording import Attempt, Question, current, noting
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace
from cachekit_plugins.traces.variable_kinds import name_of

PATCHES = Patches()
_GETTER = re.compile(r"(^|_)(get|is|has|are|current|count|enabled|version|find|tls|len)(_|$)")
# These read only their arguments, or state that is guarded. Dynamo adds guards on the sizes.
_SELF_CONTAINED = re.compile(
    r"""
    (math|cmath|_?operator|re|itertools|_?functools|_?collections|builtins|_?heapq|_?struct)\..*
    | (typing|typing_extensions|copy|dataclasses|inspect|types|enum|optree|numpy)\..*
    | sys\.intern | (os|posix)\.fspath
    | torch\.fx\.experimental\.symbolic_shapes\.(guard_|sym_)\w+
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
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:!]*\.")
_SHAPES = "torch.fx.experimental.symbolic_shapes"
# These look only at the identity or the class of an argument, or are lookups of their own.
_BLIND = frozenset("type callable getattr hasattr setattr len next".split())  # noqa: SIM905


def attach(seams: Seams) -> None:
    """Patch the trackers. Only a process that traces needs this."""
    kinds = trackers.classes()
    builtins = [
        kind for kind in kinds if name_of(kind).endswith("Builtin") or name_of(kind) == "Type"
    ]
    functions = ("TorchInGraphFunction", "SkipFunction", "PolyfilledFunction")
    of_lists = [
        it for it in torch._dynamo.variables.ListVariable.__mro__ if "call_method" in vars(it)
    ]
    for chosen, name, note in (
        (builtins, "call_function", _note_builtin),
        ([kind for kind in kinds if name_of(kind) in functions], "call_function", _note_function),
        ([kind for kind in kinds if name_of(kind) == "Tensor"], "call_method", _note_tensor_method),
        ([kind for kind in kinds if name_of(kind).endswith("Constant")], "call_method", _note_text),
        (of_lists[:1], "call_method", _note_sort),
    ):
        trackers.replace_in_each(seams, chosen, name, functools.partial(_noting, note))


def _noting(note: Any, original: Any) -> Any:
    """`note` is given the result, unless that has come from traced code."""

    def call(self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if (recording := current.get()) is None:
            return original(self, tx, *args, **kwargs)
        if trackers.real_value(self) is sys.getrecursionlimit:  # We have raised it for now.
            with noting() as attempt:
                if attempt.is_in_the_programs_code():  # `inspect` asks only to bound a loop.
                    _ask_by_name(attempt, "sys", "getrecursionlimit", (), {})
            return torch._dynamo.variables.ConstantVariable.create(recording.recursion_limit)
        (traced, ran), result = recording.code_so_far(), None
        try:
            result = original(self, tx, *args, **kwargs)
            return result
        finally:
            with noting() as attempt:
                folded = result if len(attempt.codes) == traced else None
                attempt.has_just_run_code = recording.watch.count > ran
                gpu_reads.note_fold(attempt, self, folded, (args, kwargs))
                note(attempt, self, folded, *args, *kwargs.values())

    return call


def _note_builtin(attempt: Attempt, callee: Any, result: Any, args: Any, kwargs: Any) -> None:
    function = getattr(callee, "fn", None) or callee.as_python_constant()
    name = getattr(function, "__name__", "")
    if result is None:
        return
    if name in ("id", "hash"):
        note_address(attempt, name, args[0], result)
    elif name in ("isinstance", "issubclass"):
        _note_membership(attempt, function, *args)
    elif function is dir:
        _ask_again(attempt, questions.listed_by_dir, args, kwargs)
    elif function is str.format:
        _note_format(attempt, result, args, kwargs)
    elif name not in _BLIND:
        note_operands(attempt, name, result, [*args, *kwargs.values()])


def _note_text(attempt: Attempt, text: Any, result: Any, name: str, args: Any, kwargs: Any) -> None:
    if name == "format":
        _note_format(attempt, result, [text, *args], kwargs)
    elif name in ("format_map", "__mod__"):
        _require_plain_fields(text, result)
        note_operands(attempt, "format", result, [*args, *kwargs.values()])


def _note_sort(attempt: Attempt, items: Any, result: Any, name: str, *_: Any) -> None:
    if name == "sort":
        note_operands(attempt, "sorted", result, [items])


def _note_format(attempt: Attempt, result: Any, args: Any, kwargs: Any) -> None:
    """A field such as `{0.scale}` reads an attribute, of which Dynamo knows nothing."""
    if is_a_value(result):
        is_asked = _ask_again(attempt, str.format, args, kwargs)
        if not is_asked:
            _require_plain_fields(args[0], result)
        note_operands(attempt, "format", result, () if is_asked else [*args, *kwargs.values()])


def _require_plain_fields(template: Any, result: Any) -> None:
    if is_a_value(result) and _FIELD_WITH_ATTRIBUTE.search(str(trackers.upcoming_value(template))):
        raise UncacheableTrace(
            SkipReason.CONSTANT_RESULT, "a format field reads an attribute", "Use an f-string"
        )


def _ask_again(attempt: Attempt, function: Any, args: Any, kwargs: Any) -> bool:
    # A call that ran the user's code is not repeated, since that code may have effects. What it
    # reads is described instead.
    if attempt.has_just_run_code:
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
            attempt.names.update(("__annotations__", *annotated_names(cls)))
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
    if is_a_getter and _ask_by_name(attempt, module, name, args, kwargs):
        return
    if module == _SHAPES and not _SELF_CONTAINED.fullmatch(f"{module}.{name}"):
        attempt.uses_hints |= not all(map(trackers.is_constant, args))
    elif not is_library(module) or _SELF_CONTAINED.fullmatch(f"{module}.{name}"):
        if name not in _BLIND and not module.startswith("torch"):
            note_operands(attempt, name, result, [*args, *kwargs.values()])
    elif is_a_value(result) and not name.startswith(("is_", "_is_")):
        raise UncacheableTrace(
            SkipReason.CONSTANT_RESULT, f"Dynamo takes the result of {name}() for a constant"
        )
    elif is_a_value(result):
        _note_tensor_method(attempt, None, result, name)


def _ask_by_name(attempt: Attempt, module: str, name: str, args: Any, kwargs: Any) -> bool:
    try:
        keywords = tuple((word, trackers.plain_value(it)) for word, it in kwargs.items())
        question = Question(module, name, tuple(map(trackers.plain_value, args)), keywords)
    except LookupError:  # An argument is no plain value, so the call cannot be stored.
        return False
    if any(type(it) not in ATOMS for it in (*question.arguments, *dict(keywords).values())):
        return False
    if not hasattr(sys.modules.get(module), name):
        raise UncacheableTrace(SkipReason.CONSTANT_RESULT, f"{name}() cannot be asked again")
    attempt.ask_by_name(question)
    return True


def _note_tensor_method(attempt: Attempt, _: Any, result: Any, name: str, *__: Any) -> None:
    attempt.names.add(name)
    if is_a_value(result) and name not in _GUARDED_METHODS and name not in DESCRIBED_PROPERTIES:
        raise UncacheableTrace(
            SkipReason.CONSTANT_RESULT, f"Dynamo takes a tensor's {name}() for a constant"
        )


@PATCHES.wrap("torch._dynamo.variables.misc:ComptimeVariable.call_function")
def _comptime(original: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses a callback that runs while Dynamo traces."""
    with noting():
        # `mark_static` adds a guard in this way, and does nothing else.
        if tx.f_code is not torch._dynamo.comptime.comptime.force_static.__code__:
            raise UncacheableTrace(
                SkipReason.CONSTANT_RESULT, "it runs a comptime callback", "Remove the callback"
            )
    return original(self, tx, *args, **kwargs)


PATCHES += [
    Patch(
        "torch._dynamo.variables:BuiltinVariable.call_function",
        "Notes the calls that Dynamo folds, here and for torch's functions and a tensor's methods.",
    ),
]
