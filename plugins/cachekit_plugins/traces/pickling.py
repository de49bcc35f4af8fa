"""Pickles the parts of a trace. What is the user's stays out, and is found among live objects."""

import io
import pickle
import types
from collections.abc import Callable
from typing import Any

import torch

from cachekit_plugins.fingerprints.libraries import is_library
from cachekit_plugins.traces.objects import current_gpu, is_the_current_gpu
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace

Reference = tuple[str, Any]
_CURRENT_GPU = ("gpu", None)


class _Pickler(pickle.Pickler):
    """Refuses what belongs to the user, unless `refer` names it."""

    refer: Callable[[Any], Reference | None]

    def persistent_id(self, obj: Any) -> Reference | None:
        return self.refer(obj) or (_CURRENT_GPU if is_the_current_gpu(obj) else None)

    def reducer_override(self, obj: Any) -> Any:
        named = obj if isinstance(obj, type | types.FunctionType) else type(obj)
        module = str(named.__module__)
        if not is_library(module):
            raise pickle.PicklingError(f"no guard leads to {module}.{named.__qualname__}")
        if issubclass(type(obj), torch.Tensor):
            raise pickle.PicklingError("it holds a tensor")
        if type(obj) is torch._dynamo.source.DefaultsSource:  # torch 2.11 cannot load its own.
            return type(obj), (obj.base, obj.idx_key, obj.is_kw)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    """Asks for each live object that the pickle refers to."""

    resolve: Callable[[str, Any], object]

    def persistent_load(self, reference: Reference) -> object:
        if reference == _CURRENT_GPU:
            return torch.device("cuda", current_gpu())
        return self.resolve(*reference)


def dumps(value: object, refer: Callable[[Any], Reference | None], why: SkipReason) -> bytes:
    """`refer` names each object that the reader has its own of."""
    pickler = _Pickler(written := io.BytesIO(), protocol=5)
    pickler.refer = refer
    try:
        pickler.dump(value)
    except UncacheableTrace:
        raise
    except Exception as error:  # noqa: BLE001 - pickling raises many kinds
        raise UncacheableTrace(why, f"a part of it cannot be stored ({error})") from None
    return written.getvalue()


def loads_plain(data: bytes) -> Any:
    """Load a pickle that refers to no live object."""
    return _Unpickler(io.BytesIO(data)).load()


def loads(data: bytes, resolve: Callable[[str, Any], object]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.resolve = resolve
    # On torch 2.11, making one kind of source adds a guard to the current trace.
    with torch._guards.tracing(torch._guards.TracingContext(None)):
        return unpickler.load()
