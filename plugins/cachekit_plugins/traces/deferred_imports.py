"""Leaves the compiler unimported for as long as every frame is served from a trace.

Generated code needs Inductor's runtime, but not its lowerings or AOTAutograd's tracer. torch
imports those in a few places on the way to a hit, each time for one small name.
"""

import builtins
import contextlib
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from cachekit import Cache, Patch, Patches, Seams
from cachekit_plugins.fingerprints.custom_ops import TORCH_NAMESPACES
from cachekit_plugins.fingerprints.libraries import is_library

PATCHES = Patches()
_DEBUG_BACKEND, _COMPILER = "torch._dynamo.repro.after_dynamo", "torch._inductor.compile_fx"
_PACKAGES = (
    *("torch._dynamo", "torch._functorch", "torch._functorch._aot_autograd"),
    *("torch._inductor", "torch._inductor.codegen", "torch._inductor.runtime"),
)
_CODECACHE, _DEBUG = "torch._inductor.codecache", "torch._inductor.debug"
_KERNEL_SOURCE = "user_defined_triton_kernel_transitive_closure_source_code"
_GENERATED = "torch._inductor.runtime.compile_tasks."
# Inductor registers torch's function of the same name for each of these.
PLAIN_EXTERN_KERNELS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "_int_mm", "_scaled_mm")
_at_the_start = frozenset(sys.modules)  # A reader has these too, since Dynamo is being imported.
_NOT_CODE = re.compile(r"^\s*(#|from |import ).*", re.MULTILINE)


class Deferral:
    """Whether a stock `torch.compile` would have imported the compiler by now, and we have not."""

    def __init__(self) -> None:
        self.is_pending = False
        self.seams = Seams()
        self._promised: set[str] = set()

    def promise(self, modules: Collection[str]) -> None:
        """Let the program reach these as attributes, as it could after a compile."""
        new = {name for name in modules if name not in self._promised and name not in sys.modules}
        self._promised |= new
        for parent in filter(sys.modules.get, sorted({name.rpartition(".")[0] for name in new})):
            members = vars(sys.modules[parent])
            usual = members.get("__getattr__")
            if type(usual) is not functools.partial:
                hook = functools.partial(self._attribute, parent, usual)
                self.seams.set(sys.modules[parent], "__getattr__", hook)

    def _attribute(self, package: str, usual: Any, name: str) -> Any:
        if (wanted := f"{package}.{name}") not in self._promised:
            if usual is None:
                raise AttributeError(f"module {package!r} has no attribute {name!r}")
            return usual(name)
        below = sorted(it for it in self._promised if f"{it}.".startswith(f"{wanted}."))
        self._promised.difference_update(below)
        for module in below:
            importlib.import_module(module)
        return sys.modules[wanted]

    def end(self) -> bool:
        """Import what was left out, and return whether there was anything."""
        was_pending, self.is_pending = self.is_pending, False
        if type(vars(torch._inductor).get("debug")) is _DebugModule:
            del torch._inductor.debug
        for name in (_DEBUG_BACKEND, _COMPILER) if was_pending else ():
            importlib.import_module(name)
        return was_pending

    @contextlib.contextmanager
    def answering_imports(self) -> Iterator[None]:
        """Let torch make a stand-in graph's key, or load a graph. No other code sees a change."""
        if not self.is_pending or _COMPILER in sys.modules:
            yield
            return
        usual = builtins.__import__

        def answer(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            found = self._stub_for(globals, name, *fromlist) if globals and fromlist else None
            return found or usual(name, globals, locals, fromlist, level)

        patch = Seams()
        patch.set(builtins, "__import__", answer)
        # This imports every code generator, and torch's own have no passes to add to a key.
        patch.set(importlib.import_module(_CODECACHE), "init_backend_registration", lambda: None)
        try:
            yield
        finally:
            patch.undo()

    def _stub_for(self, importer: dict[str, Any], *wanted: str) -> SimpleNamespace | None:
        name = str(importer.get("__name__"))
        if name == _CODECACHE and wanted == ("torch._inductor.codegen.wrapper", _KERNEL_SOURCE):
            return SimpleNamespace(**{_KERNEL_SOURCE: _source_of_a_kernel})
        if name == _CODECACHE and wanted == ("graph", "GraphLowering"):
            # Nobody can have set this hook without importing its class.
            is_unset = "torch._inductor.graph" not in sys.modules
            lowering = SimpleNamespace(save_output_code=None)
            return SimpleNamespace(GraphLowering=lowering) if is_unset else None
        if not name.startswith(_GENERATED) or wanted[0] in sys.modules:
            return None
        if wanted == ("torch._inductor.codegen.memory_planning", "_align"):
            return SimpleNamespace(_align=torch._inductor.utils._align)
        if wanted == ("torch._inductor.select_algorithm", "extern_kernels"):
            if needs_no_compiler(Path(importer["__file__"]).read_text()):
                kernels = {kernel: getattr(torch, kernel) for kernel in PLAIN_EXTERN_KERNELS}
                return SimpleNamespace(extern_kernels=SimpleNamespace(**kernels))
            self.end()
        return None


def public_modules() -> list[str]:
    """The loaded modules of torch, other than those that `_submodule` finds by itself."""
    return sorted(
        name
        for name in list(sys.modules)
        if name.startswith("torch.")
        and not name.startswith(_PACKAGES)
        and name not in _at_the_start
    )


def _source_of_a_kernel(*args: Any, **kwargs: Any) -> Any:
    wrapper = importlib.import_module("torch._inductor.codegen.wrapper")
    return getattr(wrapper, _KERNEL_SOURCE)(*args, **kwargs)


def needs_no_compiler(source: str) -> bool:
    """Whether all that generated code names is there. The compiler's import defines operators."""
    code = _NOT_CODE.sub("", source)
    try:
        for name in set(re.findall(r"\btorch\.([\w.]*\w)", code)):
            functools.reduce(getattr, name.split("."), torch)
    except AttributeError:
        return False
    return set(re.findall(r"\bextern_kernels\.(\w+)", code)) <= set(PLAIN_EXTERN_KERNELS)


class _DebugBackend:
    """Stands for Dynamo's `WrapBackendDebug`, whose module imports AOTAutograd and networkx."""

    def __init__(self, backend: Any) -> None:
        functools.update_wrapper(self, backend)
        self._torchdynamo_orig_backend = backend
        self.__name__ = self._compiler_name = backend.compiler_name
        self.get_compiler_config = backend.get_compiler_config

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        wrap = importlib.import_module(_DEBUG_BACKEND).wrap_backend_debug
        return wrap(self._torchdynamo_orig_backend, self._compiler_name)(*args, **kwargs)


class _DebugModule:
    """Stands for `torch._inductor.debug`, of which each call of a graph reads one switch.

    The import of the real module takes its place.
    """

    RECORD_GRAPH_EXECUTION = False

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(_DEBUG), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(importlib.import_module(_DEBUG), name, value)


def _submodule(package: str, name: str) -> ModuleType:
    """A program may rely on `torch.compile` to have imported, say, `torch._inductor.metrics`."""
    if name.startswith("__") or importlib.util.find_spec(f"{package}.{name}") is None:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")


def _defers(cache: Cache, seams: Seams, backend: Any) -> bool:
    if type(backend) is not torch._TorchCompileInductorWrapper or _COMPILER in sys.modules:
        return False
    deferral = cache.state(Deferral)
    for package in () if deferral.is_pending else _PACKAGES:
        if "__getattr__" not in vars(module := importlib.import_module(package)):
            seams.set(module, "__getattr__", functools.partial(_submodule, package))
    vars(torch._inductor).setdefault("debug", _DebugModule())
    deferral.is_pending = True
    return True


@PATCHES.wrap("torch._dynamo.eval_frame:get_compiler_fn")
def _get_compiler_fn(cache: Cache, seams: Seams, original: Any, compiler_fn: Any) -> Any:
    """Makes Inductor's backend without importing the compiler."""
    return (
        _DebugBackend(compiler_fn) if _defers(cache, seams, compiler_fn) else original(compiler_fn)
    )


@PATCHES.wrap("torch:_TorchCompileInductorWrapper.get_compiler_config")
def _get_compiler_config(cache: Cache, seams: Seams, original: Any, self: Any) -> Any:
    """Reads Inductor's settings without importing the compiler."""
    if not _defers(cache, seams, self):
        return original(self)
    with torch._inductor.config.patch(self.config):
        return torch._inductor.config.get_config_copy()


@PATCHES.wrap("torch._ops:_OpNamespace.__getattr__")
def _operator(cache: Cache, original: Any, self: Any, op_name: str) -> Any:
    """Imports the compiler when the program asks for an operator that it may define."""
    try:
        return original(self, op_name)
    except AttributeError:
        is_torchs = self.name in TORCH_NAMESPACES and not op_name.startswith("__")
        if not (is_torchs and _is_called_by_the_program() and cache.state(Deferral).end()):
            raise
    return original(self, op_name)


def _is_called_by_the_program() -> bool:
    """torch asks such questions in the middle of its own imports."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("cachekit"):
        frame = frame.f_back
    return not is_library(str(frame.f_globals.get("__name__")))


PATCHES += [
    Patch("builtins:__import__", "Answers a few of torch's imports while a trace's graph loads."),
    Patch(
        f"{_CODECACHE}:init_backend_registration", "Imports no code generator for a trace's key."
    ),
    Patch("torch._inductor:__getattr__", "Imports a deferred submodule that a program asks for."),
]
