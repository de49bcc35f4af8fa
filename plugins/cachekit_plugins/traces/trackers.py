"""Looks at Dynamo's `VariableTracker`s without making it read more, which would add guards."""

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cachekit import Seams
from cachekit_plugins.traces.objects import ATOMS

UNKNOWN: Any = type("Unknown", (), {})()


def classes() -> list[type]:
    found = [torch._dynamo.variables.VariableTracker]
    for kind in found:
        found += [child for child in type.__subclasses__(kind) if child not in found]
    return found


def realized(tracker: Any) -> Any:
    """The tracker behind a lazy one, once Dynamo has made it."""
    return tracker.unwrap() if "Lazy" in type(tracker).__name__ else tracker


def is_constant(tracker: Any) -> bool:
    return issubclass(type(realized(tracker)), torch._dynamo.variables.ConstantVariable)


def real_value(tracker: Any) -> Any:
    """The object that it stands for, if it holds that."""
    fields = vars(realized(tracker))
    of_its_class = getattr(type(realized(tracker)), "_fn", UNKNOWN)  # It stands for one builtin.
    return next((fields[name] for name in ("value", "fn", "_fn") if name in fields), of_its_class)


def upcoming_value(tracker: Any) -> Any:
    """Its real value, also before an instruction has made Dynamo wrap that."""
    cache = vars(realized(tracker)).get("_cache")
    return real_value(tracker) if cache is None else getattr(cache, "value", UNKNOWN)


def is_new(tracker: Any) -> bool:
    """Whether the traced code has made its object, of which Dynamo holds only an empty example."""
    is_made = type(vars(realized(tracker)).get("mutation_type")).__name__.endswith("New")
    return is_made and not hasattr(type(real_value(tracker)), "_member_map_")


def items_of(tracker: Any) -> list[Any] | None:
    """The trackers in a list, a tuple, a set or a dict."""
    items = vars(realized(tracker)).get("items")
    if isinstance(items, dict):
        return [*(getattr(key, "vt", key) for key in dict.keys(items)), *dict.values(items)]
    return list(items) if type(items) in (list, tuple) else None


def plain_value(tracker: Any) -> Any:
    """Its real value, also through tuples and lists. It raises `LookupError` if there is none."""
    if (value := real_value(tracker)) is not UNKNOWN and not is_new(tracker):
        return value
    kind = {"TupleVariable": tuple, "SizeVariable": tuple, "ListVariable": list}.get(
        type(realized(tracker)).__name__
    )
    if kind is None:
        raise LookupError
    return kind(map(plain_value, items_of(tracker) or ()))


def objects_in(tracker: Any, depth: int) -> Iterator[Any]:
    """The existing instances that it stands for, or holds at most so far down."""
    if (items := items_of(tracker)) is not None:
        for item in items if depth else ():
            yield from objects_in(item, depth - 1)
    elif (value := real_value(tracker)) is not UNKNOWN and not is_new(tracker):
        is_named = issubclass(type(value), type | types.ModuleType) or type(value) in _CODE
        yield from () if is_named or type(value) in ATOMS else [value]


_CODE = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)


def replace_in_each(seams: Seams, kinds: list[type], name: str, make: Callable[[Any], Any]) -> None:
    """Set the method to `make(method)` in each class that defines it.

    These methods call each other as deeply as the traced code does. `Seams.wrap` would take five
    frames for each call, and so bring a deep model to the recursion limit.
    """
    for kind in kinds:
        if type(method := vars(kind).get(name)) is types.FunctionType:
            seams.set(kind, name, make(method))
