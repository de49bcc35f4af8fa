"""Watches what a compile asks of the process groups, since none of it is in torch's keys.

Every way to a rank, a group's size or a collective ends in a method of `ProcessGroup`. Those are
patched only while torch compiles, so a step pays nothing.
"""

import contextlib
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

from cachekit import Cache, Layer, Patch, Seams
from cachekit_plugins.common.context import setting
from cachekit_plugins.common.torch_names import COMPILE_ENTRIES
from cachekit_plugins.fingerprints import distributed

LAYER = Layer("rank_reads")
RANK, COLLECTIVE, SIZE_OF = "rank", "collective", "size of "
_COLLECTIVE_METHODS = re.compile(r"gather|scatter|reduce|broadcast|all_?to_?all|send|recv|barrier")
# These modules ask for the rank only to name a file or to prefix a line of a log.
_LOGGING_MODULES = (
    *("logging", "torch._logging", "torch._dynamo.repro", "torch._dynamo.debug_utils"),
    *("torch._inductor.debug", "torch.distributed.c10d_logger", "cachekit.", "cachekit_plugins."),
)

_compiling: ContextVar[bool] = ContextVar("cachekit_compiling", default=False)


class _Reads(Counter[str]):
    """How often each question has been asked during a compile."""


def mark(cache: Cache) -> Counter[str] | None:
    """Return a mark for `since`, or None outside a watched compile, where reads would go unseen."""
    is_watched = _compiling.get() or not distributed.is_initialized()
    return cache.state(_Reads).copy() if is_watched else None


def since(cache: Cache, before: Counter[str] | None) -> set[str]:
    return {RANK} if before is None else set(cache.state(_Reads) - before)


def _asker(frame: FrameType | None) -> str:
    """The module that wants to know, above torch's own ways of asking."""
    while frame and frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d":
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")) if frame else ""


def _is_being_traced() -> bool:
    """A collective on fake tensors goes into the graph, and nobody waits in it."""
    native = sys.modules["torch"]._C
    return native._get_dispatch_mode(native._TorchDispatchModeKey.FAKE) is not None


def _watched(cache: Cache, name: str, method: Any) -> Callable[..., Any]:
    reads = cache.state(_Reads)

    def call(group: Any, *args: Any, **kwargs: Any) -> Any:
        if not _compiling.get():
            pass  # The call comes from another thread of the job.
        elif name in ("rank", "size"):
            if not _asker(sys._getframe(1)).startswith(_LOGGING_MODULES):
                reads[RANK if name == "rank" else SIZE_OF + str(group.group_name)] += 1
        elif not _is_being_traced():
            reads[COLLECTIVE] += 1
            cache.leases.release_all()  # The ranks that it needs may be waiting for this one.
        return method(group, *args, **kwargs)

    call.cachekit_original = method  # type: ignore[attr-defined]
    return call


class _Watch:
    """Keeps `ProcessGroup` patched for as long as any thread compiles."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._compiles = 0
        self._patches = Seams()

    @contextlib.contextmanager
    def scope(self, cache: Cache) -> Iterator[None]:
        with self._lock:
            self._compiles += 1
            if self._compiles == 1:
                self._patch(cache)
        try:
            with setting(_compiling, True):
                yield
        finally:
            with self._lock:
                self._compiles -= 1
                if not self._compiles:
                    self._patches.undo()

    def _patch(self, cache: Cache) -> None:
        group = sys.modules["torch.distributed"].ProcessGroup
        for name in list(vars(group)):
            if name in ("rank", "size") or _COLLECTIVE_METHODS.search(name):
                self._patches.set(group, name, _watched(cache, name, getattr(group, name)))


def watching(cache: Cache) -> contextlib.AbstractContextManager[None]:
    """Wrap a compile. A collective inside it ends this process's leases."""
    is_distributed = distributed.is_initialized()
    return cache.state(_Watch).scope(cache) if is_distributed else contextlib.nullcontext()


@LAYER.wrap(*COMPILE_ENTRIES)
def _compile(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Watches the process groups while a graph compiles."""
    with watching(cache):
        return original(*args, **kwargs)


LAYER.patches.append(
    Patch("torch.distributed:ProcessGroup.*", "Notes ranks, sizes and collectives.")
)
