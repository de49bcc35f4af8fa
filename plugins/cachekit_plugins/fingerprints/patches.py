"""Functions of torch that somebody has replaced. A graph, and torch itself, call them by name."""

import functools
import operator
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from cachekit_plugins.fingerprints.code import fingerprint, fingerprint_if_known
from cachekit_plugins.fingerprints.libraries import has_user_code, is_library

_MODULES = (
    *("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._VF"),
    *("torch.fft", "torch.linalg", "torch.special"),
)
_NATIVE = (types.BuiltinFunctionType, types.MethodDescriptorType)
# They run before a graph or outside it, and frameworks wrap them freely.
_NEVER_IN_A_GRAPH = (
    "compile",
    "load",
    "save",
    "backward",
    "manual_seed",
    "__repr__",
    "__deepcopy__",
)
_SPELLING = re.compile(r"^(fft|linalg|special)_|(?<=^log)_(?=sigmoid)")

# This holds each owner's members when they were last checked, and the names of those replaced.
_judged: dict[str, tuple[dict[str, Any], list[str]]] = {}


def facts(*, before_autograd: bool = True) -> dict[str, str]:
    """Return a fact for each replaced function. An untouched torch has none."""
    replaced = {f"patched {name}": value for name, value in _replaced()}
    return {
        name: fingerprint(value, name) if before_autograd else fingerprint_if_known(value)
        for name, value in replaced.items()
    }


def _replaced() -> Iterator[tuple[str, Any]]:
    torch = sys.modules["torch"]
    owners = {name: sys.modules.get(name) for name in _MODULES}
    owners |= {"torch.Tensor": torch.Tensor, "torch.nn.Parameter": torch.nn.Parameter}
    for owner_name, owner in owners.items():
        members = dict(vars(owner)) if owner is not None else {}
        before, names = _judged.get(owner_name, ({}, []))
        is_same = list(before) == list(members) and all(
            map(operator.is_, before.values(), members.values())
        )
        if not is_same:
            names = [
                name
                for name, value in members.items()
                if name not in _NEVER_IN_A_GRAPH and _is_out_of_place(name, value)
            ]
            _judged[owner_name] = (members, names)
        yield from ((f"{owner_name}.{name}", members[name]) for name in names)


def _is_out_of_place(name: str, value: Any) -> bool:
    kind = type(value)
    if kind is types.FunctionType:
        if has_user_code(value):
            return True
    elif kind not in _NATIVE:
        if kind in (functools.partial, functools.partialmethod):
            return True
        return callable(value) and not isinstance(value, type) and not is_library(kind.__module__)
    # One of torch's own, under the name of another: `torch.Tensor.relu = torch.Tensor.tanh`.
    own_name = value.__name__
    return name not in (own_name, _SPELLING.sub("", own_name)) and "_" not in (name[0], own_name[0])
