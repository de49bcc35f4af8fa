"""Keeps the closure, defaults and globals of a model's `forward` out of vLLM's file.

torch would pickle them by value, so a reader would compute with the writer's tensors. The file only
names them instead, and a reader puts in its own.
"""

import contextlib
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

from cachekit import Patches, Refused
from cachekit_plugins.common import pickle_steps
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints.live_objects import ATOMS, closure_of

PATCHES = Patches()
_COMPILED = "torch._dynamo.aot_compile:AOTCompiledFunction"
_forward: ContextVar[Any] = ContextVar("cachekit_vllm_forward", default=None)


def of(model: Any) -> contextlib.AbstractContextManager[Any]:
    """A file that is saved or loaded in this block is this model's."""
    return setting(_forward, getattr(model.forward, "__func__", model.forward))


def require_no_tensor(file: bytes) -> None:
    """Only the compiled pieces inside it may hold any, as their constants."""
    if any(step.value == "_load_from_bytes" for step in pickle_steps.of(file)):
        raise Refused("vLLM's file holds a tensor of this process")


def _by_name(global_names: Collection[str]) -> dict[str, Any]:
    forward = _forward.get()
    scopes: dict[str, dict[Any, Any]] = {
        "cell": closure_of(forward),
        "default": dict(enumerate(forward.__defaults__ or ())) | (forward.__kwdefaults__ or {}),
        "global": {name: it for name, it in forward.__globals__.items() if name in global_names},
    }
    return {
        f"{scope} {name}": value
        for scope, values in scopes.items()
        for name, value in values.items()
        if type(value) not in ATOMS
    }


@PATCHES.wrap(f"{_COMPILED}.serialize")
def _serialize(original: Any, cls: Any, fn: Any, external_data: Any = None) -> Any:
    """Leaves out what a model's `forward` holds."""
    if _forward.get():
        external_data = _by_name(fn._artifacts.runtime_env.used_globals)
    return original(cls, fn, external_data)


@PATCHES.wrap(f"{_COMPILED}.deserialize")
def _deserialize(
    original: Any, cls: Any, data: bytes, f_globals: Any = None, external_closure_data: Any = None
) -> Any:
    """Puts the reader's own in its place."""
    if forward := _forward.get():
        external_closure_data = _by_name(forward.__globals__)
    return original(cls, data, f_globals, external_closure_data)
