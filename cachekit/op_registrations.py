"""Remembers the Python kernels given to `torch.library`, which the dispatcher cannot hand back.

This is in the core because it has to start with `import torch`, before any plugin is loaded.
"""

import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

from cachekit.import_watch import when_imported
from cachekit.seams import SeamMismatch, Seams

# "namespace/name.overload/dispatch key", as in `torch.library._impls` -> the kernel.
_kernels: dict[str, Callable[[], object]] = {}


def kernel(registration: str) -> object | None:
    reference = _kernels.get(registration)
    return reference() if reference else None


def start_recording() -> Callable[[], None]:
    """Returns the function that stops it."""
    seams = Seams()

    def impl(original: Any, self: Any, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, op_name, fn, *args, **kwargs)
        name = op_name if isinstance(op_name, str) else op_name.name()
        dispatch_key = (args[0] if args else kwargs.get("dispatch_key")) or self.dispatch_key
        _kernels[f"{self.ns}/{name.rpartition('::')[2]}/{dispatch_key}"] = _reference(fn)
        return result

    def attach(library: ModuleType) -> None:
        try:
            seams.require(library, "Library")
            seams.wrap(library.Library, "impl", impl)
        except SeamMismatch:
            return  # Graphs with such kernels then miss, and say why.

    cancel = when_imported("torch.library", attach)

    def stop() -> None:
        cancel()
        seams.undo()
        _kernels.clear()  # They could be replaced unseen from now on.

    return stop


def _reference(fn: object) -> Callable[[], object]:
    try:
        return weakref.ref(fn)  # The dispatcher keeps it alive for as long as it counts.
    except TypeError:
        return lambda: fn
