"""Tells torch's own changes to itself from the program's, and bounds the time of observations."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Patch, Patches, SeamMismatch, Seams
from cachekit.provisional import pristine
from cachekit_plugins.common.context import setting
from cachekit_plugins.common.dynamo_frames import backend_of
from cachekit_plugins.fingerprints import builds, inventory, tripwires, variables
from cachekit_plugins.fingerprints.libraries import has_user_code
from cachekit_plugins.fingerprints.observation import Observation

PATCHES = Patches()
_GIVEN_TO_AUTOGRAD = ("fw_compiler", "bw_compiler", "inference_compiler", "partition_fn")

# This has what is to be done at the end of the innermost stage of the compile.
_stage: ContextVar[contextlib.ExitStack | None] = ContextVar("cachekit_stage", default=None)
# This is the graph that `compile_fx` was last given. It calls itself, to apply the options.
_in_compile_fx: ContextVar[Any] = ContextVar("cachekit_compile_fx", default=None)


class _State:
    """The signature is taken at the import, before a program can wrap the function."""

    signature: inspect.Signature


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


@PATCHES.wrap("torch._inductor.compile_fx:_compile_fx_inner")
def _as_a_stage(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Marks the compile of one graph as torch's own work."""
    with stage():
        return original(*args, **kwargs)


def _as_the_programs(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with pristine.program_at_work():
            return function(*args, **kwargs)

    return call


@PATCHES.wrap("torch._inductor.compile_fx:compile_fx")
def _compile_fx(original: Any, model_: Any, example_inputs_: Any, *args: Any, **kwargs: Any) -> Any:
    """Counts `inner_compile` as foreign code, and marks torch's own work."""
    if _in_compile_fx.get() is model_:
        return original(model_, example_inputs_, *args, **kwargs)
    inner = args[0] if args else kwargs.pop("inner_compile", None)
    given = {} if inner is None else {"inner_compile": inner}
    passed = [_as_the_programs(it) if has_user_code(it) else it for it in given.values()]
    with setting(_in_compile_fx, model_), stage(), inventory.given(given):
        return original(model_, example_inputs_, *passed, *args[1:], **kwargs)


def _check_compile_fx(cache: Cache, module: ModuleType, seams: Seams) -> None:
    if list(inspect.signature(module.compile_fx).parameters)[2] != "inner_compile":
        raise SeamMismatch("the third argument of compile_fx is not inner_compile")


@PATCHES.wrap("torch._functorch.aot_autograd:aot_module_simplified")
def _aot_module_simplified(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Counts the compilers that AOTAutograd is given as foreign code."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(stage())
        if _in_compile_fx.get() is None:  # Otherwise they are Inductor's own.
            passed = cache.state(_State).signature.bind(*args, **kwargs).arguments
            given = {name: passed.get(name) for name in _GIVEN_TO_AUTOGRAD}
            stack.enter_context(inventory.given(given))
        return original(*args, **kwargs)


@PATCHES.wrap("torch._dynamo.convert_frame:_compile")
def _compile_frame(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Marks Dynamo's work on a frame as torch's own."""
    tripwires.trip_objects()  # There are some only if this frame is inside another compile.
    with setting(_in_compile_fx, None), variables.lifted(), stage():
        return original(*args, **kwargs)


@PATCHES.wrap("torch._dynamo.output_graph:OutputGraph.call_user_compiler")
def _call_backend(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Marks the work of a user's backend as the program's."""
    inductor = getattr(sys.modules.get("torch._inductor"), "compile_fx", None)
    backends = [backend_of(self.compiler_fn), getattr(inductor, "compile_fx", None)]
    is_foreign = has_user_code(backends)
    with pristine.program_at_work() if is_foreign else contextlib.nullcontext():
        return original(self, *args, **kwargs)


@PATCHES.wrap("torch._dynamo.variables:UserFunctionVariable.__init__")
def _trace_function(original: Any, self: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
    """Counts a patch that Dynamo traces as one that ran."""
    tripwires.trip(getattr(fn, "__func__", fn) if inspect.ismethod(fn) else fn)
    original(self, fn, *args, **kwargs)


@PATCHES.wrap("torch._dynamo.guards:CheckFunctionManager.__init__")
def _build_guards(original: Any, *args: Any, **kwargs: Any) -> None:
    """Shows the guards each function as it is when nobody watches it."""
    with tripwires.lifted():
        original(*args, **kwargs)


def _note_signature(cache: Cache, module: ModuleType, seams: Seams) -> None:
    cache.state(_State).signature = inspect.signature(module.aot_module_simplified)


def _attach_at_once(cache: Cache, _: ModuleType, seams: Seams) -> None:
    inventory.vouched_for.update(cache.settings.vouch_for)
    seams.on_undo(inventory.vouched_for.clear)


PATCHES += [
    Patch("os:environ", "Notes the variables that foreign code reads, while a graph compiles."),
    Patch("torch.library:Library.impl", "Notes the kernels of operators, from `import torch` on."),
    Patch("torch._ops:OperatorBase.py_impl", "Notes their rules, from `import torch` on."),
]
_SET_UP = {
    "gc": _attach_at_once,
    "torch._functorch.aot_autograd": _note_signature,
    "torch._inductor.compile_fx": _check_compile_fx,
}
LAYER = Layer("inventory", _SET_UP, patches=PATCHES)
