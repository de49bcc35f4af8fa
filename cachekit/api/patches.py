"""A layer's changes to another package, as data that `cachekit doctor` can list."""

import functools
import importlib
import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from cachekit.api.cache import Cache
from cachekit.patching.seams import Seams

F = TypeVar("F", bound=Callable[..., Any])
Condition = Callable[[Cache, ModuleType], object]


@dataclass(frozen=True)
class Patch:
    """One change to `target`, which is written `module:Class.name` or `module:name`.

    `upstream` links a workaround to the thread about its cause. `requires` lists further names in
    the module, separated by spaces, that the function reads. It is applied only `when` that is
    true. A patch with no `function` is one that the layer makes for a while, by itself.
    """

    target: str
    reason: str
    upstream: str = ""
    function: Callable[..., Any] | None = None
    is_wrapper: bool = True
    requires: str = ""
    when: Condition | None = None

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    def apply(self, cache: Cache, module: ModuleType, seams: Seams) -> None:
        if self.function is None or (self.when and not self.when(cache, module)):
            return
        for path in self.requires.split():
            seams.require(*_owner_and_name(module, path, seams))
        offered = {"cache": cache, "seams": seams}
        names = inspect.signature(self.function).parameters
        wanted = itertools.takewhile(lambda name: name != "original", names)
        function = functools.partial(self.function, *(offered.get(it, module) for it in wanted))
        owner, name = _owner_and_name(module, self.target.partition(":")[2], seams)
        if self.is_wrapper:
            seams.wrap(owner, name, function)
        else:
            seams.set(owner, name, function())


class Patches(list[Patch]):
    """A list with decorators that add to it. A function's docstring is the patch's reason.

    Before `original`, a function may name the parameters `cache` and `seams`. Any other name
    there is given the target's module. The keywords are fields of `Patch`.
    """

    def wrap(self, *targets: str, **fields: Any) -> Callable[[F], F]:
        """Send calls of each target to `function(original, ...)`, as `Seams.wrap` does."""

        def add(function: F) -> F:
            reason = " ".join((function.__doc__ or "").partition("\n\n")[0].split())
            self.extend(Patch(target, reason, function=function, **fields) for target in targets)
            return function

        return add

    def set(self, *targets: str, **fields: Any) -> Callable[[F], F]:
        """Set each target to what the function returns."""
        return self.wrap(*targets, is_wrapper=False, **fields)

    def attach(self, cache: Cache, seams: Seams) -> None:
        """Apply them now. This is for a layer that imports its patches only when they are used."""
        for patch in self:
            seams.declared.append(patch)
            patch.apply(cache, importlib.import_module(patch.module), seams)


def _owner_and_name(module: ModuleType, path: str, seams: Seams) -> tuple[object, str]:
    owner: object = module
    *classes, name = path.split(".")
    for step in classes:
        seams.require(owner, step)
        owner = getattr(owner, step)
    return owner, name
