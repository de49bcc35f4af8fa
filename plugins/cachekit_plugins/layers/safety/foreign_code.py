"""Tells torch's own changes to itself from the program's, and bounds the time of observations."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, SeamMismatch, Seams
from cachekit.provisional import pristine
from cachekit_plugins.common.dynamo_frames import backend_of
from cachekit_plugins.fingerprints import builds, inventory, tripwires, variables
from cachekit_plugins.fingerprints.libraries import has_user_code
from cachekit_plugins.fingerprints.observation import Observation

_GIVEN_TO_AUTOGRAD = ("fw_compiler", "bw_compiler", "inference_compiler", "partition_fn")

# This has what is to be done at the end of the innermost stage of the compile.
_stage: ContextVar[contextlib.ExitStack | None] = ContextVar("cachekit_stage", default=None)
# This is the graph that `compile_fx` was last given. It calls itself, to apply the options.
_in_compile_fx: ContextVar[Any] = ContextVar("cachekit_compile_fx", default=None)


@contextlib.contextmanager
def stage() -> Iterator[None]:
    """Wrap a call in which torch compiles."""
    with pristine.torch_at_work(), builds.remembered(), contextlib.ExitStack() as at_the_end:
        at_the_end.callback(_stage.reset, _stage.set(at_the_end))
        yield


def observe(observation: Observation, then: Callable[[], object] = lambda: None) -> None:
    """Let it watch until the current stage ends, and `then` call that."""
    if (at_the_end := _stage.get()) is not None:
        at_the_end.callback(then)
        at_the_end.callback(observation.stop)
        observation.start()
        return
    if not observation.is_empty:
        observation.refuse("it was compiled in a way that cannot be watched")
    then()


def _as_a_stage(original: Any, *args: Any, **kwargs: Any) -> Any:
    with stage():
        return original(*args, **kwargs)


def _as_the_programs(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with pristine.program_at_work():
            return function(*args, **kwargs)

    return call


def _attach_inductor(cache: Cache, module: ModuleType, seams: Seams) -> None:
    def compile_fx(
        original: Any, model_: Any, example_inputs_: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if _in_compile_fx.get() is model_:
            return original(model_, example_inputs_, *args, **kwargs)
        inner = args[0] if args else kwargs.pop("inner_compile", None)
        given = {} if inner is None else {"inner_compile": inner}
        passed = [_as_the_programs(it) if has_user_code(it) else it for it in given.values()]
        reset = _in_compile_fx.set(model_)
        try:
            with stage(), inventory.given(given):
                return original(model_, example_inputs_, *passed, *args[1:], **kwargs)
        finally:
            _in_compile_fx.reset(reset)

    if list(inspect.signature(module.compile_fx).parameters)[2] != "inner_compile":
        raise SeamMismatch("the third argument of compile_fx is not inner_compile")
    seams.wrap(module, "compile_fx", compile_fx)
    seams.wrap(module, "_compile_fx_inner", _as_a_stage)


def _attach_autograd(cache: Cache, module: ModuleType, seams: Seams) -> None:
    signature = inspect.signature(module.aot_module_simplified)

    def aot_module_simplified(original: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(stage())
            if _in_compile_fx.get() is None:  # Otherwise they are Inductor's own.
                passed = signature.bind(*args, **kwargs).arguments
                given = {name: passed.get(name) for name in _GIVEN_TO_AUTOGRAD}
                stack.enter_context(inventory.given(given))
            return original(*args, **kwargs)

    seams.wrap(module, "aot_module_simplified", aot_module_simplified)


def _attach_dynamo(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    import torch

    dynamo = torch._dynamo

    def compile_frame(original: Any, *args: Any, **kwargs: Any) -> Any:
        tripwires.trip_objects()  # There are some only if this frame is inside another compile.
        reset = _in_compile_fx.set(None)
        try:
            with variables.lifted(), stage():
                return original(*args, **kwargs)
        finally:
            _in_compile_fx.reset(reset)

    def call_backend(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        inductor = getattr(torch._inductor, "compile_fx", None)
        backends = [backend_of(self.compiler_fn), getattr(inductor, "compile_fx", None)]
        is_foreign = has_user_code(backends)
        with pristine.program_at_work() if is_foreign else contextlib.nullcontext():
            return original(self, *args, **kwargs)

    def trace_function(original: Any, self: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        tripwires.trip(getattr(fn, "__func__", fn) if inspect.ismethod(fn) else fn)
        original(self, fn, *args, **kwargs)

    def build_guards(original: Any, *args: Any, **kwargs: Any) -> None:
        with tripwires.lifted():
            original(*args, **kwargs)

    seams.wrap(convert_frame, "_compile", compile_frame)
    seams.wrap(dynamo.output_graph.OutputGraph, "call_user_compiler", call_backend)
    seams.wrap(dynamo.variables.UserFunctionVariable, "__init__", trace_function)
    seams.wrap(dynamo.guards.CheckFunctionManager, "__init__", build_guards)


def _attach_at_once(cache: Cache, _: ModuleType, seams: Seams) -> None:
    inventory.vouched_for.update(cache.settings.vouch_for)
    seams.on_undo(inventory.vouched_for.clear)


LAYER = Layer(
    "inventory",
    {
        "gc": _attach_at_once,
        "torch._inductor.compile_fx": _attach_inductor,
        "torch._functorch.aot_autograd": _attach_autograd,
        "torch._dynamo.convert_frame": _attach_dynamo,
    },
)
