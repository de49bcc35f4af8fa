"""An `import` inside a function. It may be on a branch that the program never takes.

To run it for a fingerprint could change the job, or end it.
"""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from cachekit.provisional import import_watch
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints import libraries
from cachekit_plugins.fingerprints.references import Import, Reference

# torch never imports these itself, and they change its settings when they are.
_TEST_UTILITIES = "torch.testing._internal"

_attempted: set[str] = set()
_is_our_search: ContextVar[bool] = ContextVar("cachekit_own_module_search", default=False)


def watch() -> Callable[[], None]:
    """Note each module that the program asks for. Returns the function that stops it."""

    def note(name: str) -> bool:
        _attempted.update(() if _is_our_search.get() else [name])
        return False

    return import_watch.around_imports(note, contextlib.nullcontext)


def _exists(module: str) -> bool:
    with setting(_is_our_search, True):
        return importlib.util.find_spec(module) is not None


class LocalImport(NamedTuple):
    """One use of a name that such a statement binds."""

    function: Any
    statement: Import
    reference: Reference

    @property
    def module(self) -> str:
        relative = "." * self.statement.level + self.statement.module
        return importlib.util.resolve_name(relative, self.function.__globals__.get("__package__"))

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    def is_foreign(self) -> bool:
        """A package that is not installed has no code to run."""
        if libraries.is_library(self.package):
            return self.module.startswith(_TEST_UTILITIES)
        if self.package in sys.modules:
            return sys.modules[self.package] is not None
        return _exists(self.package)

    def has_failed(self) -> bool:
        """Whether the program has tried it in vain, which need not be so on another machine."""
        parts = self.module.split(".")
        parents = (".".join(parts[: count + 1]) for count in range(len(parts)))
        members = (f"{self.module}.{name}" for name in self.statement.members or ())
        tried = _attempted.intersection((*parents, *members))
        return not self.is_loaded() and not tried <= sys.modules.keys()

    def is_loaded(self) -> bool:
        """Whether the statement would run no module."""
        module = sys.modules.get(self.module)
        if module is None or "__path__" not in vars(module):
            return module is not None
        absent = (name for name in self.statement.members or () if name not in vars(module))
        return not any(_exists(f"{self.module}.{name}") for name in absent)

    def run(self) -> Any:
        name, members, level = self.statement
        return importlib.__import__(name, self.function.__globals__, {}, members or (), level)
