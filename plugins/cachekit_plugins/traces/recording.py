"""Watches one ordinary trace, for what it depends on and what it makes. It changes nothing."""

import contextlib
import dataclasses
import os
import re
import sys
import time
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from cachekit import Patches
from cachekit.provisional import messages
from cachekit_plugins.fingerprints.libraries import is_library
from cachekit_plugins.fingerprints.observation import Observation
from cachekit_plugins.traces import (
    addresses,
    captured_graph,
    ddp_split,
    guards,
    optimizers,
    set_order,
)
from cachekit_plugins.traces.bypass import BypassReason, UncacheableTrace
from cachekit_plugins.traces.frame import Frame
from cachekit_plugins.traces.optimizers import Preparation

PATCHES = Patches()
_GETTER = re.compile(r"(^|_)(get|is|has|are|current|count|enabled|version|find)(_|$)")
_ENVIRONMENT_CODE = {
    member.__code__: name
    for name, member in vars(type(os.environ)).items()
    if isinstance(member, types.FunctionType)
}


class Question(NamedTuple):
    """A call that Dynamo makes while it traces, and whose answer it takes for a constant."""

    module: str
    name: str
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


@dataclasses.dataclass
class Attempt:
    """Dynamo starts over when it finds a graph break, and only its last attempt counts."""

    output: Any = None
    codes: list[types.CodeType] = dataclasses.field(default_factory=list)
    users_codes: list[types.CodeType] = dataclasses.field(default_factory=list)
    users_functions: list[types.FunctionType] = dataclasses.field(default_factory=list)
    variables: list[Any] = dataclasses.field(default_factory=list)  # Names read from `os.environ`.
    # These are the calls of `hasattr` on a module.
    probes: set[tuple[str, str]] = dataclasses.field(default_factory=set)
    left_out: dict[tuple[Any, str], None] = dataclasses.field(default_factory=dict)  # Guards.
    calls_id: bool = False
    addresses: set[int] = dataclasses.field(default_factory=set)
    questions: list[Question] = dataclasses.field(default_factory=list)
    resumes: dict[int, tuple[types.CodeType, tuple[Any, ...]]] = dataclasses.field(
        default_factory=dict
    )
    made_globals: dict[str, object] = dataclasses.field(default_factory=dict)
    imports: dict[str, str] = dataclasses.field(default_factory=dict)
    graphs: list[captured_graph.CapturedGraph] = dataclasses.field(default_factory=list)
    optimizers: dict[int, Preparation] = dataclasses.field(default_factory=dict)  # By their ids.
    recipe: guards.Recipe | None = None
    refusal: UncacheableTrace | None = None

    def refuse(self, why: BypassReason, detail: str) -> None:
        self.refusal = self.refusal or UncacheableTrace(why, detail)


class Recording:
    """What is noted while Dynamo traces one frame."""

    def __init__(self, frame: Frame, observation: Observation) -> None:
        self.frame, self.observation = frame, observation
        self.attempt = Attempt()
        self.globals_before = set(frame.globals)
        self.started = time.monotonic()
        self.backend_seconds = 0.0


current: ContextVar[Recording | None] = ContextVar("cachekit_recording", default=None)


@contextlib.contextmanager
def _noting() -> Iterator[Attempt]:
    """An error of ours must not reach Dynamo in the middle of a trace."""
    recording = current.get()
    attempt = recording.attempt if recording else Attempt()
    try:
        yield attempt
    except UncacheableTrace as refusal:
        attempt.refuse(refusal.why, str(refusal))
    except Exception as error:  # noqa: BLE001 - the frame is traced as usual
        attempt.refuse(
            BypassReason.SPECIAL_MODE,
            f"its trace could not be followed ({messages.describe(error)})",
        )


def _constant(variable: Any) -> Any:
    """Return a constant, without making Dynamo look at a new value, which would add a guard."""
    if not variable.is_realized() or not variable.is_python_constant():
        raise LookupError
    return variable.as_python_constant()


def _note_question(attempt: Attempt, function: Any, args: Any, kwargs: Any) -> None:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or ""
    is_torchs = _GETTER.search(name) and module.startswith(("torch", "importlib"))
    # The recursion limit is left out: `inspect` asks for it, and a compile raises it as it goes.
    if not is_torchs and (module, name) != ("sys", "get_int_max_str_digits"):
        return
    try:
        keywords = tuple((word, _constant(variable)) for word, variable in kwargs.items())
        question = Question(module, name, tuple(map(_constant, args)), keywords)
    except LookupError:  # It is about a tensor, which has guards.
        return
    if not hasattr(sys.modules.get(module), name):
        raise UncacheableTrace(
            BypassReason.CONSTANT_RESULT, f"{module}.{name} cannot be asked again"
        )
    if question not in attempt.questions:
        attempt.questions.append(question)


def _note_inlined(attempt: Attempt, code: Any, symbolic_locals: Any, translator: Any) -> None:
    attempt.codes.append(code)
    if not is_library(str(translator.f_globals.get("__name__"))):
        attempt.users_codes.append(code)
        variable = vars(translator.funcvar).get("vt", translator.funcvar)  # A generator wraps it.
        if type(function := vars(variable).get("fn")) is types.FunctionType:
            attempt.users_functions.append(function)
    if (method := _ENVIRONMENT_CODE.get(code)) == "__getitem__":
        attempt.variables.append(symbolic_locals["key"])
    elif method:
        raise UncacheableTrace(BypassReason.WHOLE_ENVIRONMENT, f"it calls os.environ.{method}")


def _note_end(frame: Frame, attempt: Attempt, output: Any) -> None:
    try:
        attempt.variables = sorted({str(_constant(name)) for name in attempt.variables})
    except LookupError:
        raise UncacheableTrace(
            BypassReason.WHOLE_ENVIRONMENT, "a variable's name is not a constant"
        ) from None
    attempt.made_globals |= {hook.name: frame.globals[hook.name] for hook in output.cleanups}
    attempt.imports = dict(output.import_sources)
    attempt.recipe = guards.recipe_of(frame, output, attempt.left_out)


def _note_guards(attempt: Attempt, asked_for: tuple[Any, ...]) -> None:
    """Dynamo drops those on signatures, annotations and the standard library's globals."""
    all_dropped = getattr(attempt.output.tracing_context.guards_context, "skip_install", False)
    for guard in asked_for:
        source = guard.originating_source
        if all_dropped or torch._dynamo.source.is_from_skip_guard_source(source):
            attempt.left_out[source, guard.create_fn_name()] = None


def _note_set(reveals_order: Callable[[], bool]) -> None:
    with _noting() as attempt:
        if attempt.output and not attempt.recipe and reveals_order():
            where = attempt.output.current_tx.f_code.co_name
            attempt.refuse(
                BypassReason.SET_ORDER, f"{where} goes through a set, in the order of its hashes"
            )


def _runs_str_untraced(builtin: Any) -> bool:
    """`generic_str` traces it. torch 2.13 has that function, but does not use it for `str()`."""
    call_str = getattr(builtin, "call_str", None)
    return call_str is not None and "generic_str" not in call_str.__code__.co_names


@PATCHES.wrap("torch._dynamo.output_graph:OutputGraph.__init__")
def _start_attempt(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Starts the record anew when Dynamo starts again."""
    original(self, *args, **kwargs)
    if recording := current.get():
        recording.attempt = Attempt(output=self)


@PATCHES.wrap("torch._dynamo.symbolic_convert:InliningInstructionTranslator.__init__")
def _inline(
    original: Any,
    self: Any,
    parent: Any,
    code: Any,
    symbolic_locals: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Notes each function that is traced."""
    original(self, parent, code, symbolic_locals, *args, **kwargs)
    with _noting() as attempt:
        _note_inlined(attempt, code, symbolic_locals, self)


@PATCHES.wrap(
    "torch._dynamo.variables:TorchInGraphFunctionVariable.call_function",
    "torch._dynamo.variables:SkipFunctionVariable.call_function",
    "torch._dynamo.variables:PolyfilledFunctionVariable.call_function",
)
def _call_function(original: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Notes the questions that Dynamo answers by running torch's functions."""
    try:
        return original(self, tx, args, kwargs)
    finally:
        with _noting() as attempt:
            _note_question(attempt, self.as_python_constant(), args, kwargs)


@PATCHES.wrap("torch._dynamo.variables:BuiltinVariable.call_id")
def _call_id(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes addresses, which must not end up in a trace."""
    result = original(*args, **kwargs)
    with _noting() as attempt, contextlib.suppress(LookupError):
        attempt.calls_id = True
        attempt.addresses.add(_constant(result))
    return result


@PATCHES.wrap("torch._dynamo.variables:PythonModuleVariable.call_obj_hasattr")
def _module_has(original: Any, self: Any, tx: Any, name: str) -> Any:
    """Notes which attributes of modules were asked for."""
    with _noting() as attempt:
        module = self.value.__name__
        if sys.modules.get(module) is not self.value:
            raise UncacheableTrace(BypassReason.CONSTANT_RESULT, f"{module} cannot be asked again")
        attempt.probes.add((module, name))
    return original(self, tx, name)


@PATCHES.wrap(
    "torch._dynamo.variables:BuiltinVariable.call_str",
    when=lambda _, variables: _runs_str_untraced(variables.BuiltinVariable),
)
def _call_str(original: Any, self: Any, tx: Any, arg: Any) -> Any:
    """Refuses a `__str__` that runs untraced."""
    with _noting() as attempt:
        if isinstance(arg, torch._dynamo.variables.UserDefinedObjectVariable):
            attempt.refuse(BypassReason.CONSTANT_RESULT, "str() of an object may run untraced")
    return original(self, tx, arg)


@PATCHES.wrap("torch._dynamo.variables.functions:invoke_and_store_as_constant")
def _store_as_constant(original: Any, tx: Any, fn: Any, name: str, *args: Any, **kw: Any) -> Any:
    """Refuses a result that is assumed to be constant."""
    with _noting() as attempt:
        attempt.refuse(
            BypassReason.CONSTANT_RESULT, f"{name} is marked with assume_constant_result"
        )
    return original(tx, fn, name, *args, **kw)


@PATCHES.wrap("torch._dynamo.variables.misc:ComptimeVariable.call_function")
def _comptime(original: Any, self: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses a callback that runs while Dynamo traces."""
    with _noting() as attempt:
        # `mark_static` adds a guard in this way, and does nothing else.
        if tx.f_code is not torch._dynamo.comptime.comptime.force_static.__code__:
            attempt.refuse(BypassReason.CONSTANT_RESULT, "it runs a comptime callback")
    return original(self, tx, *args, **kwargs)


@PATCHES.wrap("torch._dynamo.resume_execution:ContinueExecutionCache.lookup")
def _make_resume(original: Any, cls: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes how each resume function was made."""
    resume = original(cls, code, *args, **kwargs)
    recording = current.get()
    if recording and code is recording.frame.code and not kwargs:
        recording.attempt.resumes[id(resume)] = (resume, args)
    return resume


@PATCHES.wrap("torch._dynamo.codegen:PyCodegen.setup_globally_cached")
def _cache_globally(original: Any, self: Any, name: str, value: Any) -> Any:
    """Notes the globals that Dynamo makes."""
    instructions = original(self, name, value)
    with _noting() as attempt:
        attempt.made_globals[instructions[-1].argval] = value
    return instructions


@PATCHES.wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler")
def _call_backend(original: Any, self: Any, gm: Any, example_inputs: Any) -> Any:
    """Notes the graph, and times its compile."""
    recording, started = current.get(), time.monotonic()
    if recording is None:
        return original(self, gm, example_inputs)
    with _noting() as attempt:
        attempt.graphs.append(captured_graph.inspect_graph(self, gm, example_inputs))
        addresses.require_absent(attempt.addresses, attempt.graphs[-1].text, "its graph")
    recording.observation.see_variables(True)
    try:
        compiled = original(self, gm, example_inputs)
    finally:
        recording.observation.see_variables(False)
        recording.backend_seconds += time.monotonic() - started
    with _noting() as attempt:
        if isinstance(compiled, torch.fx.GraphModule) and attempt.graphs:
            attempt.graphs[-1].split = ddp_split.Split.of(compiled)
    return compiled


@PATCHES.wrap("torch._dynamo.guards:install_guard")
def _install_guard(original: Any, *guards: Any, **kwargs: Any) -> None:
    """Notes the guards that Dynamo drops."""
    original(*guards, **kwargs)
    with _noting() as attempt:
        if attempt.output:
            _note_guards(attempt, guards)


@PATCHES.wrap("torch._dynamo.guards:CheckFunctionManager.__init__")
def _build_guards(
    original: Any, self: Any, f_code: Any, output_graph: Any, *args: Any, **kwargs: Any
) -> None:
    """Notes how the guards are built."""
    original(self, f_code, output_graph, *args, **kwargs)
    recording = current.get()
    if recording and output_graph is recording.attempt.output:
        with _noting() as attempt:
            _note_end(recording.frame, attempt, output_graph)


PATCHES += set_order.patches(_note_set) + optimizers.patches(_noting)
