"""Calls of functions that are marked with `assume_constant_result`. A reader makes them too."""

import contextlib
import json
import re
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import GlobalStateGuard

from cachekit import Patches
from cachekit_plugins.traces.objects import ATOMS, CONSTANT_PREFIX
from cachekit_plugins.traces.recording import current, noting
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace
from cachekit_plugins.traces.variable_kinds import name_of

PATCHES = Patches()
_DEVICES = torch._C._autocast_supported_devices()
_OF_MODES = re.compile("grad_mode|autocast|torch_function")
_REPEATED_CONTEXTS = ("GradMode", "AutocastMode")
Modes = tuple[bool, tuple[tuple[bool, torch.dtype], ...], bool]
# Dynamo changes much of torch's state while it traces. These read none of that, or the modes.
_STEADY = re.compile(
    r"""
    torch\.(torch_version|_vendor|version)\b.*
    | .*\.(
        \w*is_(available|built|initialized) | is_\w+_(available|supported) | __getattr__
        | device_count | current_accelerator | get_device_(capability|name|properties)
        | get_(rank|world_size) | is_(grad|autocast)_enabled | get_(autocast|default)_dtype
    )
    """,
    re.VERBOSE,
)


def _modes() -> Modes:
    """Dynamo really enters the traced code's `no_grad` and `autocast`."""
    autocast = ((torch.is_autocast_enabled(it), torch.get_autocast_dtype(it)) for it in _DEVICES)
    return torch.is_grad_enabled(), tuple(autocast), torch.is_autocast_cache_enabled()


def _enter(modes: Modes) -> None:
    torch._C._set_grad_enabled(modes[0])
    torch.set_autocast_cache_enabled(modes[2])
    for device, (is_enabled, dtype) in zip(_DEVICES, modes[1], strict=True):
        torch.set_autocast_enabled(device, is_enabled)
        torch.set_autocast_dtype(device, dtype)


@contextlib.contextmanager
def _under(modes: Modes) -> Iterator[None]:
    usual = _modes()
    with torch._dynamo.utils.maybe_disable_inference_mode():
        _enter(modes)
        try:
            yield
        finally:
            _enter(usual)


def _other_context(tx: Any) -> str:
    """What the traced code has really entered or set so far, beyond the modes."""
    for hook in tx.output.cleanup_hooks:
        owner = getattr(hook, "__self__", hook)
        if getattr(owner, "cleanup_fn", True) and name_of(type(owner)) not in _REPEATED_CONTEXTS:
            return "runs in a context"
    states: Any = (torch._dynamo.convert_frame.initial_global_state, GlobalStateGuard())
    before, now = (json.loads(state.__getstate__()) for state in states)
    changed = (name for name in now if now[name] != before[name] and not _OF_MODES.match(name))
    return next((f"runs with another {name}" for name in changed), "")


def _is_of_torch(module: object) -> bool:
    return str(module).partition(".")[0] == "torch"


def _is_the_functions_own(caller: FrameType | None) -> bool:
    """Whether a call from there is its doing, and not that of torch or of an import."""
    for depth, (frame, _) in enumerate(traceback.walk_stack(caller)):
        if frame.f_globals is globals():
            return depth > 0
        if _is_of_torch(frame.f_globals.get("__name__")) or frame.f_code.co_name == "<module>":
            return False
    return False


def _call(function: Any, arguments: Any, keywords: Any) -> tuple[Any, str]:
    """Return its result, and why that may differ outside the trace, if it may."""
    if sys.getprofile() is not None:
        return function(*arguments, **keywords), "runs under a profiler"
    asked: list[str] = []

    def on_event(frame: FrameType, event: str, native: Any) -> None:
        if event == "call" and frame.f_code.co_name != "<module>":
            module, name, caller = (
                frame.f_globals.get("__name__"),
                frame.f_code.co_name,
                frame.f_back,
            )
        elif event == "c_call":
            module, name, caller = native.__module__, native.__name__, frame
        else:
            return
        is_steady = _STEADY.fullmatch(f"{module}.{name}") and "config" not in str(module)
        if _is_of_torch(module) and not is_steady and _is_the_functions_own(caller):
            asked.append(f"calls {module}.{name}")

    sys.setprofile(on_event)
    try:
        return function(*arguments, **keywords), next(iter(asked), "")
    finally:
        sys.setprofile(None)


class Raised(NamedTuple):
    """Stands for the result of a call that has failed, or that only a trace can make."""

    name: str


class ConstantCall(NamedTuple):
    """One call, with the modes in which Dynamo made it."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    modes: Modes

    @property
    def label(self) -> str:
        return f"the result of {getattr(self.function, '__qualname__', 'a constant function')}"

    def answer(self) -> Any:
        arguments, keywords = _copied((self.arguments, self.keywords))
        try:
            with _under(self.modes):
                result, doubt = _call(self.function, arguments, keywords)
        except Exception as error:  # noqa: BLE001 - the trace that follows meets it too
            return Raised(type(error).__name__)
        return Raised(doubt) if doubt else result

    def is_the_same(self, other: "ConstantCall") -> bool:
        (ours, form), (theirs, their_form) = (
            torch.utils._pytree.tree_flatten(tuple(call[1:])) for call in (self, other)
        )
        return (self.function, form) == (other.function, their_form) and all(
            a is b or (type(a) in ATOMS and repr(a) == repr(b))
            for a, b in zip(ours, theirs, strict=True)
        )


def _copied(value: Any) -> Any:
    """Dynamo makes a list or a dict anew for each call, which the function may change."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple) else value


@PATCHES.wrap("torch._dynamo.variables.functions:invoke_and_store_as_constant")
def _store_as_constant(original: Any, tx: Any, fn: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Notes the call of a function that is marked with `assume_constant_result`."""
    if (recording := current.get()) is None:
        return original(tx, fn, name, args, kwargs)
    made = recording.constants

    def call(*arguments: Any, **keywords: Any) -> Any:
        this = ConstantCall(fn, *_copied((arguments, keywords)), _modes())  # type: ignore[call-arg]
        # A stored trace that has missed may have made this very call.
        known = recording.frame.answers[len(made) :]
        with recording.watch.paused():
            is_known = known and this.is_the_same(known[0][0]) and type(known[0][1]) is not Raised
            result, doubt = (known[0][1], "") if is_known else _call(fn, arguments, keywords)
        made.append((this, result))
        with noting():
            if any(map(torch.is_tensor, torch.utils._pytree.tree_leaves((arguments, keywords)))):
                raise UncacheableTrace(
                    SkipReason.CONSTANT_RESULT, f"{name} is assumed constant, and given a tensor"
                )
            if doubt := doubt or _other_context(tx):
                raise UncacheableTrace(
                    SkipReason.CONSTANT_RESULT, f"{name} is assumed constant, and {doubt}"
                )
        return result

    before = set(tx.output.global_scope)
    # Dynamo would give the result a name that the traced code may use for something else.
    result = original(tx, call, CONSTANT_PREFIX + name, args, kwargs)
    for added in tx.output.global_scope.keys() - before:
        if added.startswith(CONSTANT_PREFIX):
            recording.attempt.constant_names[added] = len(made) - 1
    return result
