"""What tracing leaves behind in the process, which a hit must leave too."""

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from cachekit import Patch, Patches, Seams, digest
from cachekit_plugins.fingerprints.libraries import is_library
from cachekit_plugins.traces import deferred_imports

PATCHES = Patches(
    [Patch("warnings:_showwarnmsg", "Notes the warnings of a trace, while it is made.")]
)
# Programs tell by `calls_captured` whether anything was traced, and the backend keeps its own.
_REPEATED = ("graph_break", "unimplemented", "inline_call", "resumes")
# What follows this in a message may show values and paths.
_CONTEXT = "Developer debug context"


@dataclasses.dataclass
class Aftermath:
    """The effects of one trace."""

    counts: list[tuple[str, str, int]] = dataclasses.field(default_factory=list)
    warnings: list[tuple[str, type[Warning]]] = dataclasses.field(default_factory=list)
    modules: list[str] = dataclasses.field(default_factory=list)  # These are torch's public ones.

    def repeat(self, code: Any, scope: dict[str, Any]) -> None:
        for section, name, count in self.counts:
            torch._dynamo.utils.counters[section][name] += count
        for text, category in self.warnings:
            place = (code.co_filename, code.co_firstlineno, scope.get("__name__"))
            warnings.warn_explicit(text, category, *place, registry=_shown)


_shown: dict[Any, Any] = {}


def _counts() -> dict[tuple[str, str], int]:
    counters = torch._dynamo.utils.counters
    found = {(of, name): n for of in _REPEATED for name, n in counters.get(of, {}).items()}
    return found | {("stats", "unique_graphs"): counters.get("stats", {}).get("unique_graphs", 0)}


def _without_context(message: str) -> str:
    start, marker, _ = message.partition(_CONTEXT)
    return f"{start}({digest(message)[:8]})" if marker else start


def _is_in_the_backend() -> bool:
    """A graph that is loaded from torch's own cache does not repeat the backend's warnings."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_name != "call_user_compiler":
        frame = frame.f_back
    return frame.f_back is not None


@contextlib.contextmanager
def noted(aftermath: Aftermath) -> Iterator[None]:
    before, seams = _counts(), Seams()
    module: Any = sys.modules.get("_py_warnings", warnings)
    original, shows = warnings._showwarnmsg, module._showwarnmsg_impl  # type: ignore[attr-defined]

    def show(msg: Any) -> None:
        # With another function in that place, torch is collecting warnings for itself.
        if module._showwarnmsg_impl is shows and not _is_in_the_backend():
            category = next(it for it in msg.category.__mro__ if is_library(it.__module__))
            aftermath.warnings.append((str(msg.message), category))
        original(msg)

    seams.set(warnings, "_showwarnmsg", show)
    try:
        yield
    finally:
        seams.undo()
        aftermath.modules = deferred_imports.public_modules()
        for (section, name), count in _counts().items():
            if added := count - before.get((section, name), 0):
                aftermath.counts.append((section, _without_context(str(name)), added))


def kernel_table() -> tuple[list[Any], int]:
    """Dynamo's Triton kernels, and how many sets of arguments it has for them."""
    table = torch._higher_order_ops.triton_kernel_wrap.kernel_side_table
    return list(table.id_to_kernel.values()), len(table.constant_args)


def extend_kernel_table(kernels: Sequence[Any], argument_sets: int) -> None:
    """The keys of later graphs hold places in it. None stands for a kernel that Dynamo made."""
    table = torch._higher_order_ops.triton_kernel_wrap.kernel_side_table
    for kernel in kernels:
        table.add_kernel(kernel or object())
    for _ in range(argument_sets):
        table.add_constant_args({})
