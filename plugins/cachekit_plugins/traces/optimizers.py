"""What Dynamo does to an optimizer while it traces its step. A reader must do the same.

It makes the optimizer's state, by calling `_init_group` instead of tracing it, and it marks the
parameters and the state as having fixed addresses.
"""

import dataclasses
import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from cachekit import Patches
from cachekit_plugins.fingerprints.libraries import is_library_function
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace


@dataclasses.dataclass
class Group:
    """Stands for one of the optimizer's groups among the arguments of a call."""

    index: int


@dataclasses.dataclass
class Preparation:
    """One optimizer that a trace has met."""

    source: Any
    reads_groups: bool = False
    calls: list[list[Any]] = dataclasses.field(default_factory=list)  # These are of `_init_group`.

    def repeat(self, optimizer: Any) -> list[Any]:
        """Prepare this optimizer, unless it is so already. Return all that the trace was told."""
        changed = []
        for group in optimizer.param_groups if self.reads_groups else ():
            _mark(group["params"])
            is_new = all(
                (p.is_cuda or p.is_xpu) and p not in optimizer.state for p in group["params"]
            )
            if is_new and "capturable" in group:
                changed.append((group, group["capturable"]))
                group["capturable"] = True
        try:
            return [self._call(optimizer, arguments) for arguments in self.calls]
        finally:
            for group, usual in changed if _restores_capturable() else ():
                group["capturable"] = usual

    def _call(self, optimizer: Any, stored: list[Any]) -> Any:
        _require_torchs(optimizer)
        variable = torch._dynamo.variables.optimizer.OptimizerVariable
        variable.move_step_if_cpu(types.SimpleNamespace(value=optimizer))
        arguments = [
            optimizer.param_groups[value.index] if type(value) is Group else _fresh(value)
            for value in stored
        ]
        result = optimizer._init_group(*arguments)
        _mark(optimizer.state)
        return result, *(tuple(value) for value in arguments if type(value) is list)


def _restores_capturable() -> bool:
    """Later releases of torch change this setting only while they make the state."""
    return hasattr(torch._dynamo.variables.optimizer, "OptimizerCapturableVariable")


def _fresh(value: Any) -> Any:
    return [] if type(value) is list else value


def _mark(tree: Any) -> None:
    for leaf in torch.utils._pytree.tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            torch._dynamo.mark_static_address(leaf, guard=True)


def _require_torchs(optimizer: Any) -> None:
    function = getattr(optimizer._init_group, "__func__", None)
    if type(function) is not types.FunctionType or not is_library_function(function):
        name = type(optimizer).__qualname__
        raise UncacheableTrace(
            SkipReason.UNCOVERED_CODE, f"{name}._init_group runs without being traced"
        )


def patches(noting: Callable[[], AbstractContextManager[Any]]) -> Patches:
    """`noting` gives the attempt that is being recorded."""
    found, owner = Patches(), "torch._dynamo.variables.optimizer:OptimizerVariable"

    def preparation(attempt: Any, variable: Any) -> Preparation:
        if variable.source is None:
            raise UncacheableTrace(SkipReason.OPAQUE_OBJECT, "no guard leads to its optimizer")
        met: dict[int, Preparation] = attempt.optimizers
        return met.setdefault(id(variable.value), Preparation(variable.source))

    @found.wrap(f"{owner}._set_capturable", requires="OptimizerVariable.move_step_if_cpu")
    def set_capturable(original: Any, self: Any, tx: Any) -> None:
        """Notes that Dynamo changes an optimizer's groups, as a hit must too."""
        with noting() as attempt:
            preparation(attempt, self).reads_groups = True
        original(self, tx)

    @found.wrap(f"{owner}.get_python_args")
    def get_python_args(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        """Notes how Dynamo sets up an optimizer's state, as a hit must too."""
        arguments, keywords = original(self, *args, **kwargs)
        with noting() as attempt:
            _require_torchs(self.value)
            if keywords:
                raise UncacheableTrace(SkipReason.SPECIAL_MODE, "_init_group is given keywords")
            groups = {id(group): Group(n) for n, group in enumerate(self.value.param_groups)}
            stored = [groups.get(id(value)) or _fresh(value) for value in arguments]
            preparation(attempt, self).calls.append(stored)
        return arguments, keywords

    return found
