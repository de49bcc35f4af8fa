"""Remembers the Python kernels given to `torch.library`, which the dispatcher cannot hand back.

This is in the core because it has to start with `import torch`, before any plugin is loaded.
"""

import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from cachekit.patching.import_watch import when_imported
from cachekit.patching.origins import is_library
from cachekit.patching.seams import SeamMismatch, Seams

# "namespace/name.overload/dispatch key", as in `torch.library._impls` -> the kernel.
_kernels: dict[str, Callable[[], object]] = {}
_by_the_program: set[str] = set()
_changes = [0]
# These only pass on a registration that their caller has asked for.
_MESSENGERS = ("cachekit.", "torch.library", "torch._library.", "torch._ops")
PY_IMPL = "py_impl "  # This starts the dispatch key of a rule that only Python's dispatcher runs.


def kernel(registration: str) -> object | None:
    reference = _kernels.get(registration)
    return reference() if reference else None


def kernels() -> dict[str, object]:
    """Those that are still in force."""
    live = sys.modules["torch.library"]._impls
    return {
        registration: reference()
        for registration, reference in list(_kernels.items())
        if registration in live or PY_IMPL in registration
    }


def is_by_the_program(registration: str) -> bool:
    """Such a kernel may well be one of torch's own functions, or hide its code."""
    return registration in _by_the_program


def version() -> tuple[int, int]:
    """It changes whenever a kernel is added, replaced or removed."""
    return _changes[0], len(sys.modules["torch.library"]._impls)


def _record(registration: str, fn: object) -> None:
    _kernels[registration], frame = _reference(fn), sys._getframe()
    while (module := str(frame.f_globals.get("__name__"))).startswith(_MESSENGERS) and frame.f_back:
        frame = frame.f_back
    (_by_the_program.discard if is_library(module) else _by_the_program.add)(registration)
    _changes[0] += 1


def start_recording() -> Callable[[], None]:
    """Returns the function that stops it."""
    seams = Seams()

    def impl(original: Any, self: Any, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, op_name, fn, *args, **kwargs)
        name = op_name if isinstance(op_name, str) else op_name.name()
        dispatch_key = (args[0] if args else kwargs.get("dispatch_key")) or self.dispatch_key
        _record(f"{self.ns}/{name.rpartition('::')[2]}/{dispatch_key}", fn)
        return result

    def py_impl(original: Any, self: Any, k: Any) -> Any:
        register = original(self, k)

        def record(fn: Any) -> Any:
            namespace, _, name = self.name().rpartition("::")
            key = getattr(k, "__name__", k)
            _record(f"{namespace or 'aten'}/{name}/{PY_IMPL}{key}", fn)
            return register(fn)

        return record

    def attach(library: ModuleType) -> None:
        try:
            seams.require(library, "Library")
            seams.wrap(library.Library, "impl", impl)
            seams.wrap(sys.modules["torch._ops"].OperatorBase, "py_impl", py_impl)
        except SeamMismatch:
            return  # Graphs with such kernels then miss, and say why.

    cancel = when_imported("torch.library", attach)

    def stop() -> None:
        cancel()
        seams.undo()
        _kernels.clear()  # They could be replaced unseen from now on.
        _changes[0] += 1

    return stop


def _reference(fn: object) -> Callable[[], object]:
    try:
        return weakref.ref(fn)  # The dispatcher keeps it alive for as long as it counts.
    except TypeError:
        return lambda: fn
