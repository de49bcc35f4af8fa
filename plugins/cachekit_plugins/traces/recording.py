"""Watches one ordinary trace, for what it depends on and what it makes. It changes nothing."""

import contextlib
import os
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
from cachekit_plugins.fingerprints.real_calls import Watch
from cachekit_plugins.traces import (
    addresses,
    aftermath,
    captured_graph,
    ddp_split,
    guards,
    optimizers,
    set_order,
    trackers,
)
from cachekit_plugins.traces.frame import Frame
from cachekit_plugins.traces.optimizers import Preparation
from cachekit_plugins.traces.questions import Repeat
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace, place_of

PATCHES = Patches()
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


class Read(NamedTuple):
    """A value that Dynamo has wrapped from a source."""

    is_whole: bool  # Dynamo takes it for a constant.
    value: Any
    place: str


class Attempt:
    """One pass of Dynamo over a frame. It starts over when it finds a graph break."""

    def __init__(self, output: Any = None) -> None:
        self.output = output
        self.refusal: UncacheableTrace | None = None
        # This is the traced code.
        self.codes: list[types.CodeType] = []
        self.users_codes: list[types.CodeType] = []
        self.scopes: dict[int, Any] = {}  # By the id of its globals, this has a function's source.
        # These are the trackers, and what they stand for.
        self.kinds: dict[type, str] = {}  # Each has the place where it was first made.
        self.reads: dict[Any, Read] = {}
        self.sourced: list[Any] = []
        self.sourceless: list[Any] = []
        self.copied: list[Any] = []  # Dynamo has taken the contents of these without sources.
        # Each maps the arguments of a reused `nested_compile_region` to those of its first use.
        self.reused: list[dict[Any, Any]] = []
        self.left_out: dict[tuple[Any, str], None] = {}  # These are guards.
        # These are what Dynamo has asked of real objects and of the process.
        self.names: set[str] = set()
        self.variables: list[Any] = []
        self.questions: list[Question] = []
        self.repeats: dict[tuple[Any, ...], tuple[Repeat, str]] = {}  # Each has its place.
        self.has_just_run_code = False  # If so, the latest fold must not be repeated.
        self.uses_hints = False  # It has asked about dynamic sizes without leaving a guard.
        self.unfinished: tuple[Any, Any] | None = None  # A translator is at an operator.
        self.folded: dict[int, Any] = {}
        self.addresses: set[int] = set()
        self.given_devices: dict[int, Any] = {}  # These are GPUs, by their ids.
        self.has_gpu_properties = False
        self.names_a_gpu = False  # It has made a GPU up, or has read the index of one.
        # These are what Dynamo has made.
        self.resumes: dict[int, tuple[types.CodeType, tuple[Any, ...]]] = {}
        self.made_globals: dict[str, object] = {}
        self.constant_names: dict[str, int] = {}  # These globals hold the result of a call.
        self.imports: dict[str, str] = {}
        self.graphs: list[captured_graph.CapturedGraph] = []
        self.optimizers: dict[int, Preparation] = {}  # These are by their ids.
        self.recipe: guards.Recipe | None = None

    def refuse(self, refusal: UncacheableTrace) -> None:
        self.refusal = self.refusal or refusal.with_traceback(None).at(self.place())

    def ask(self, repeat: Repeat) -> None:
        parts = (repeat.function, *repeat.arguments, *(value for _, value in repeat.keywords))
        key = tuple(part if type(part) is str else id(part) for part in parts)
        if key not in self.repeats:
            self.repeats[key] = (repeat, self.place())

    def ask_by_name(self, question: Question) -> None:
        if question not in self.questions:
            self.questions.append(question)

    def is_in_the_programs_code(self) -> bool:
        return not is_library(str(self.output.current_tx.f_globals.get("__name__")))

    def place(self) -> str:
        """The line of the program's own code that is being traced."""
        stack = getattr(self.output, "_current_tx", ())
        for translator in reversed(stack):
            if not is_library(str(translator.f_globals.get("__name__"))):
                return place_of(translator.f_code, translator.lineno)
        return ""


class Recording:
    """What is noted while Dynamo traces one frame."""

    def __init__(self, frame: Frame, observation: Observation) -> None:
        self.frame, self.observation = frame, observation
        self.attempt = Attempt()
        # Attempts that ended in a graph break are kept, since what they read decides where it
        # breaks.
        self.earlier: list[Attempt] = []
        # These are the calls of functions that are assumed constant, in all attempts, with results.
        self.constants: list[tuple[Any, Any]] = []
        self.watch = Watch()
        self.aftermath = aftermath.Aftermath()
        self.kernels_before = self.kernels_after = aftermath.kernel_table()
        self.recursion_limit = sys.getrecursionlimit()
        self.imported: dict[str, str] = {}  # Each module that an attempt imports has its place.
        self.globals_before = set(frame.globals)
        self.started = time.monotonic()
        self.backend_seconds = 0.0

    def code_so_far(self) -> tuple[int, int]:
        """It grows with each function that is traced, and each of the program's that is run."""
        return len(self.attempt.codes), self.watch.count

    def release(self) -> None:
        """Let go of the program's objects now, since a cycle may keep this one alive."""
        for part in (self.attempt, *self.earlier, self.watch, self):
            vars(part).clear()


current: ContextVar[Recording | None] = ContextVar("cachekit_recording", default=None)


@contextlib.contextmanager
def noting() -> Iterator[Attempt]:
    """An error of ours must not reach Dynamo in the middle of a trace."""
    recording = current.get()
    attempt = recording.attempt if recording else Attempt()
    try:
        yield attempt
    except UncacheableTrace as refusal:
        attempt.refuse(refusal)
    except Exception as error:  # noqa: BLE001 - the frame is traced as usual
        detail = f"its trace could not be followed ({messages.error_text(error)})"
        attempt.refuse(UncacheableTrace(SkipReason.SPECIAL_MODE, detail, "Please report this"))


def _note_inlined(attempt: Attempt, code: Any, symbolic_locals: Any, translator: Any) -> None:
    attempt.codes.append(code)
    variable = vars(translator.funcvar).get("vt", translator.funcvar)  # A generator wraps it.
    if not is_library(str(translator.f_globals.get("__name__"))):
        attempt.users_codes.append(code)
    if hasattr(variable, "get_source") and (source := variable.get_source()) is not None:
        attempt.scopes.setdefault(id(translator.f_globals), source)
    if (method := _ENVIRONMENT_CODE.get(code)) == "__getitem__":
        attempt.variables.append(symbolic_locals["key"])
    elif method:
        raise UncacheableTrace(SkipReason.WHOLE_ENVIRONMENT, f"it calls os.environ.{method}")


def _note_end(frame: Frame, attempt: Attempt, output: Any) -> None:
    try:
        attempt.variables = sorted({str(trackers.plain_value(name)) for name in attempt.variables})
    except LookupError:
        raise UncacheableTrace(
            SkipReason.WHOLE_ENVIRONMENT, "a variable's name is not a constant"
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
    with noting() as attempt:
        if attempt.output and not attempt.recipe and reveals_order():
            where = attempt.output.current_tx.f_code.co_name
            raise UncacheableTrace(
                SkipReason.SET_ORDER, f"{where} goes through a set, in the order of its hashes"
            )


@PATCHES.wrap("torch._dynamo.output_graph:OutputGraph.__init__")
def _start_attempt(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    """Starts the record anew when Dynamo starts again."""
    original(self, *args, **kwargs)
    if recording := current.get():
        if (earlier := recording.attempt).output:
            earlier.imports = dict(earlier.output.import_sources)
            earlier.output, earlier.sourceless = None, []
            recording.earlier.append(earlier)
        recording.attempt = Attempt(self)
        recording.attempt.questions = earlier.questions
        recording.watch.calls.clear()
        recording.watch.start()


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
    with noting() as attempt:
        _note_inlined(attempt, code, symbolic_locals, self)


@PATCHES.wrap("torch._dynamo.output_graph:OutputGraph.cleanup")
def _cleanup(original: Any, self: Any) -> None:
    """Notes the guards of a frame that Dynamo gives up on, since it never builds those."""
    recording, ending = current.get(), sys.exc_info()[1]
    errors = torch._dynamo.exc
    if recording and isinstance(ending, errors.SkipFrame | errors.Unsupported):
        with noting() as attempt, recording.watch.paused():
            if self is attempt.output:
                _note_end(recording.frame, attempt, self)
    original(self)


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
    with noting() as attempt:
        attempt.made_globals[instructions[-1].argval] = value
    return instructions


@PATCHES.wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler")
def _call_backend(original: Any, self: Any, gm: Any, example_inputs: Any) -> Any:
    """Notes the graph, and times its compile."""
    recording, started = current.get(), time.monotonic()
    if recording is None:
        return original(self, gm, example_inputs)
    recording.watch.stop()
    with noting() as attempt:
        recording.kernels_after = aftermath.kernel_table()
        attempt.graphs.append(captured_graph.inspect_graph(self, gm, example_inputs))
        addresses.require_absent(attempt.addresses, attempt.graphs[-1].text, "its graph")
    recording.observation.see_variables(True)
    try:
        compiled = original(self, gm, example_inputs)
    finally:
        recording.observation.see_variables(False)
        recording.watch.start()
        recording.backend_seconds += time.monotonic() - started
    with noting() as attempt:
        if isinstance(compiled, torch.fx.GraphModule) and attempt.graphs:
            attempt.graphs[-1].split = ddp_split.Split.of(compiled)
    return compiled


@PATCHES.wrap("torch._dynamo.guards:install_guard")
def _install_guard(original: Any, *guards: Any, **kwargs: Any) -> None:
    """Notes the guards that Dynamo drops."""
    original(*guards, **kwargs)
    with noting() as attempt:
        if attempt.output:
            _note_guards(attempt, guards)


@PATCHES.wrap("torch._dynamo.guards:CheckFunctionManager.__init__")
def _build_guards(
    original: Any, self: Any, f_code: Any, output_graph: Any, *args: Any, **kwargs: Any
) -> None:
    """Notes how the guards are built."""
    if recording := current.get():
        recording.watch.stop()
    original(self, f_code, output_graph, *args, **kwargs)
    if recording and output_graph is recording.attempt.output:
        with noting() as attempt:
            _note_end(recording.frame, attempt, output_graph)


PATCHES += set_order.patches(_note_set) + optimizers.patches(noting)
