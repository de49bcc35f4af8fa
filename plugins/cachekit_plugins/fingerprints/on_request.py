"""Attributes that count only for code that may ask for them.

A library's object counts by its name, but anybody can hang a value on it. The docstring and the
annotations of a user's function or class decide nothing, unless code reads them.
"""

import logging
import types
from collections.abc import Iterator, Set
from typing import Any

from cachekit_plugins.fingerprints import custom_ops, instances, libraries

# This maps each attribute to the names by which code comes to read it.
ABOUT_THE_SOURCE = {
    "__annotations__": {
        *("__annotations__", "annotation", "return_annotation", "get_type_hints", "get_annotations")
    },
    **{name: {name} for name in ("__doc__", "__module__", "__name__", "__qualname__")},
}


def names_in(code: types.CodeType) -> set[str]:
    return {*code.co_names, *(constant for constant in code.co_consts if type(constant) is str)}


def attributes(obj: Any, names: Set[str]) -> Iterator[tuple[str, Any]]:
    """`names` are all that the code mentions. It may compute the name of a plain public value."""
    kind = type(obj)
    is_class = issubclass(kind, type)
    if is_class and libraries.is_library_class(obj):
        owners = [base for base in obj.__mro__ if libraries.is_mutable(base)]
    elif kind is types.FunctionType and libraries.is_library_function(obj):
        owners = [obj]
    elif is_class or kind is types.FunctionType:
        asked = (name for name, ways in ABOUT_THE_SOURCE.items() if not names.isdisjoint(ways))
        yield from ((name, getattr(obj, name, None)) for name in asked)
        return
    elif instances.is_device_properties(obj):
        yield from ((name, str(getattr(obj, name))) for name in sorted(names & vars(kind).keys()))
        return
    else:
        owners = [obj] if kind is logging.Logger or custom_ops.is_operator(obj) else []
    for owner in owners:
        for name, value in list(vars(owner).items()):
            is_plain = type(value) in instances.ATOMS and not name.startswith("_")
            if is_plain or (name in names and not _is_the_librarys_own(name, value)):
                yield name, value


def _is_the_librarys_own(name: str, value: object) -> bool:
    is_code = callable(value) or hasattr(type(value), "__get__")
    is_its_code = is_code and not libraries.has_user_code(value)
    return is_its_code or (name.startswith("__") and name.endswith("__"))
