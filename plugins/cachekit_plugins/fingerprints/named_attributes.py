"""Attributes that count only for code that may ask for them.

A library's object counts by its name, but anybody can hang a value on it. The docstring and the
annotations of a user's function or class decide nothing, unless code reads them.
"""

import functools
import inspect
import logging
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from cachekit_plugins.fingerprints import custom_ops, instances, libraries
from cachekit_plugins.fingerprints.live_objects import ATOMS, is_code

NOTHING = object()  # It is the value of an attribute that is the library's own code.

# This maps each attribute to the names by which code comes to read it.
ABOUT_THE_SOURCE = {
    "__annotations__": {
        *("__annotations__", "annotation", "return_annotation", "get_type_hints", "get_annotations")
    },
    **{name: {name} for name in ("__doc__", "__module__", "__name__", "__qualname__")},
}


def about_the_source(owner: Any, name: str) -> Any:
    """One of `ABOUT_THE_SOURCE`, of a function or a class."""
    if name != "__annotations__":
        return getattr(owner, name, None)
    try:
        # Reading the attribute would give a class an empty dict, which its instances inherit.
        return inspect.get_annotations(owner)
    except NameError:  # From Python 3.14 on, an annotation may have a name that is never defined.
        return owner.__annotate__


def annotated_names(cls: type) -> set[str]:
    found = about_the_source(cls, "__annotations__")
    return names_in(found.__code__) if callable(found) else set(found)


def names_in(code: types.CodeType) -> set[str]:
    """Those in a tuple may be the attributes of a class pattern, or be looped over."""
    constants = [it for held in code.co_consts for it in (held if type(held) is tuple else [held])]
    return {*code.co_names, *(constant for constant in constants if type(constant) is str)}


class Offer(NamedTuple):
    """An attribute, and the names by which code would ask for it. With none, it always counts."""

    name: str
    read: Callable[[], Any]
    ways: Collection[str]

    @staticmethod
    def of(name: str, value: object, ways: Collection[str]) -> "Offer":
        return Offer(name, lambda: value, ways)


def offers(obj: Any) -> Iterator[Offer]:
    """Code may compute the name of a plain public value, so such a value always counts."""
    kind = type(obj)
    is_class = issubclass(kind, type)
    if is_class and libraries.is_library_class(obj):
        owners = [base for base in obj.__mro__ if libraries.is_mutable(base)]
    elif kind is types.FunctionType and libraries.is_library_function(obj):
        owners = [obj]
    elif is_class or kind is types.FunctionType:
        for name, ways in ABOUT_THE_SOURCE.items():
            yield Offer(name, functools.partial(about_the_source, obj, name), ways)
        return
    elif instances.is_device_properties(obj):
        for name in sorted(vars(kind)):
            yield Offer(name, functools.partial(_as_text, obj, name), [name])
        return
    else:
        owners = [obj] if kind is logging.Logger or custom_ops.is_operator(obj) else []
    for owner in owners:
        for name, value in list(vars(owner).items()):
            if not (name.startswith("__") and name.endswith("__")):
                is_plain = type(value) in ATOMS and not name.startswith("_")
                yield Offer(name, functools.partial(_if_foreign, value), () if is_plain else [name])


def _as_text(obj: object, name: str) -> str:
    return str(getattr(obj, name))


def _if_foreign(value: object) -> object:
    return value if not is_code(value) or libraries.has_user_code(value) else NOTHING
