"""Calls that Dynamo answered by running them on real objects. A reader makes them again."""

import sys
import types
from typing import Any, NamedTuple

from torch._guards import Source

from cachekit_plugins.fingerprints.live_objects import BOOKKEEPING
from cachekit_plugins.traces import guards
from cachekit_plugins.traces.objects import ADDED_GLOBALS, stable_name


class Repeat(NamedTuple):
    """One such call. An argument that is a `Source` stands for its value."""

    function: Any
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...] = ()

    @property
    def label(self) -> str:
        """It names attributes and classes, and no value, since it goes into a miss record."""
        shown = (
            it.name if isinstance(it, Source) else stable_name(it).rpartition(" ")[2]
            for it in self.arguments[: 2 if self.function in (getattr, hasattr) else 1]
            if type(it) is not str or self.function in (getattr, hasattr)
        )
        return f"the result of {self.function.__name__}({', '.join(shown)})"

    def answer(self, values: guards.Values) -> Any:
        try:
            arguments = [values.of(it) if isinstance(it, Source) else it for it in self.arguments]
            return self.function(*arguments, **dict(self.keywords))
        except Exception as error:  # noqa: BLE001 - that is its answer
            return f"it raises {type(error).__name__}"


def names_in(owner: Any) -> list[str]:
    """The keys of its `__dict__` in their order, without those that come and go by themselves."""
    names = _lasting(owner, vars(owner))
    if not issubclass(type(owner), types.ModuleType) or owner.__name__.split(".")[0] != "torch":
        return names
    # A compile adds submodules to torch, and Dynamo looks into its modules for many a lookup.
    return [name for name in names if f"{owner.__name__}.{name}" not in sys.modules]


def listed_by_dir(owner: Any) -> list[str]:
    return _lasting(owner, dir(owner))


def _lasting(owner: Any, names: Any) -> list[str]:
    if issubclass(type(owner), types.ModuleType):
        return [name for name in names if not ADDED_GLOBALS.fullmatch(name)]
    own = ("__init__", "__setstate__")  # Dynamo adds these to each class of module.
    return [stable_name(name) for name in names if name not in BOOKKEEPING and name not in own]
