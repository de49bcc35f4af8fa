"""An `import` inside a function. It may be on a branch that the program never takes.

To run it for a fingerprint could change the job, or end it.
"""

import importlib.util
import sys
from typing import Any, NamedTuple

from cachekit_plugins.fingerprints import libraries
from cachekit_plugins.fingerprints.references import Import, Reference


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
            return False
        return self.package in sys.modules or importlib.util.find_spec(self.package) is not None

    def is_loaded(self) -> bool:
        """Whether the statement would run no module."""
        module = sys.modules.get(self.module)
        if module is None or "__path__" not in vars(module):
            return module is not None
        absent = (name for name in self.statement.members or () if name not in vars(module))
        return not any(importlib.util.find_spec(f"{self.module}.{name}") for name in absent)

    def run(self) -> Any:
        name, members, level = self.statement
        return importlib.__import__(name, self.function.__globals__, {}, members or (), level)
