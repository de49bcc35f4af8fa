"""Run a callback once a module has been imported, without importing it ourselves.

torch's compiler modules import each other in circles. Callbacks therefore wait until the outermost
watched import has finished, when no module is half made.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], None]
ImportScope = Callable[[], contextlib.AbstractContextManager[object]]

COMPILER_PACKAGES = ("torch._dynamo", "torch._inductor", "triton")
# This package's modules are part of the circular imports, but `import torch` loads the package.
_AUTOGRAD_PACKAGE = "torch._functorch._aot_autograd"


def _find_with(
    wrap: Callable[[Any], Any],
    thread: threading.local,
    name: str,
    path: Sequence[str] | None,
    target: ModuleType | None,
) -> ModuleSpec | None:
    """Return what the other finders find, with its loader wrapped."""
    thread.busy = True
    try:
        for finder in list(sys.meta_path):
            find = getattr(finder, "find_spec", None)
            spec: ModuleSpec | None = find(name, path, target) if find else None
            if spec is not None:
                if hasattr(spec.loader, "exec_module"):
                    spec.loader = wrap(spec.loader)
                return spec
    finally:
        thread.busy = False
    return None


class _WrappedLoader:
    """Stands for a real loader until its module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def _step_aside(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader


class _Watcher:
    """A finder on `sys.meta_path` that wraps the loader of each outermost watched import."""

    def __init__(self) -> None:
        self.waiting: dict[object, tuple[str, Callback]] = {}
        self.before: dict[object, Callable[[], None]] = {}
        self.prefixes: tuple[str, ...] = (*COMPILER_PACKAGES, _AUTOGRAD_PACKAGE)
        self.thread = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not (self.waiting or self.before) or not name.startswith(self.prefixes):
            return None
        if getattr(self.thread, "busy", False):
            return None
        return _find_with(_NotifyingLoader, self.thread, name, path, target)

    def run_ready(self, just_finished: ModuleType | None = None) -> None:
        outer = getattr(self.thread, "finished", None)
        # Callbacks that register further callbacks need to know which import has just finished.
        finished = self.thread.finished = just_finished or outer
        try:
            for ticket, (name, callback) in list(self.waiting.items()):
                module = sys.modules.get(name)
                half_made = getattr(getattr(module, "__spec__", None), "_initializing", False)
                if module is None or (half_made and module is not finished):
                    continue
                # Another thread may have run it already.
                if self.waiting.pop(ticket, None) is not None:
                    callback(module)
        finally:
            self.thread.finished = outer


class _NotifyingLoader(_WrappedLoader):
    """Runs the watcher's callbacks around the work of a real loader."""

    _is_loaded = False

    def create_module(self, spec: ModuleSpec) -> Any:
        # This is the last moment at which a callback can import the module and find it whole.
        while _watcher.before and spec.name.startswith(COMPILER_PACKAGES):
            loaded_before = sys.modules.get(spec.name)
            _watcher.before.popitem()[1]()
            self._is_loaded |= sys.modules.get(spec.name) is not loaded_before
        return sys.modules[spec.name] if self._is_loaded else self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        self._step_aside(module)
        if self._is_loaded:
            return
        _watcher.thread.busy = True
        try:
            self._loader.exec_module(module)
        finally:
            _watcher.thread.busy = False
        _watcher.run_ready(module)


class _ImportUnderWay(ModuleSpec):
    """Tells the end of an import that began before the watcher, as one that imports torch has."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            _watcher.run_ready()


class _ScopedImports:
    """A finder that runs each outermost import of the wanted modules inside a scope."""

    def __init__(self, is_wanted: Callable[[str], bool], scope: ImportScope) -> None:
        self._is_wanted, self.scope = is_wanted, scope
        self.thread = threading.local()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if getattr(self.thread, "busy", False) or not self._is_wanted(name):
            return None
        return _find_with(functools.partial(_ScopedLoader, self), self.thread, name, path, target)


class _ScopedLoader(_WrappedLoader):
    """Runs a real loader inside its finder's scope."""

    def __init__(self, finder: _ScopedImports, loader: Any) -> None:
        super().__init__(loader)
        self._finder = finder

    def exec_module(self, module: ModuleType) -> None:
        self._step_aside(module)
        self._finder.thread.busy = True
        try:
            with self._finder.scope():
                self._loader.exec_module(module)
        finally:
            self._finder.thread.busy = False


_watcher = _Watcher()


def when_imported(name: str, callback: Callback) -> Callable[[], None]:
    """Call `callback(module)`, at once if `name` is loaded. Returns a function that cancels it.

    The callback runs inside somebody's `import` statement, so it must not raise.
    """
    if not name.startswith(_watcher.prefixes) and name not in sys.builtin_module_names:
        _watcher.prefixes += (name,)
    cancel = _register(_watcher.waiting, (name, callback))
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if type(spec) is ModuleSpec and not getattr(_watcher.thread, "busy", False):
        spec.__class__ = _ImportUnderWay if getattr(spec, "_initializing", False) else ModuleSpec
    _watcher.run_ready()
    return cancel


def before_compiler_import(callback: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` once, just before a compiler is imported. Returns a function that cancels."""
    return _register(_watcher.before, callback)


def around_imports(is_wanted: Callable[[str], bool], scope: ImportScope) -> Callable[[], None]:
    """Run each outermost import of a wanted module in `scope()`. Returns a function that stops."""
    finder = _ScopedImports(is_wanted, scope)
    sys.meta_path.insert(0, finder)

    def cancel() -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(finder)

    return cancel


def _register(table: dict[object, Any], value: object) -> Callable[[], None]:
    ticket = object()
    table[ticket] = value
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)

    def cancel() -> None:
        table.pop(ticket, None)

    return cancel
