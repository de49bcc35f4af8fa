"""Plain data in a class that pickle cannot rebuild: pybind11 structs and run-time named tuples."""

import collections
import functools
import inspect
import sys
import types
from typing import Any

from cachekit import Refused, Token


def strip(obj: object) -> Token | None:
    cls = type(obj)
    if isinstance(obj, tuple) and hasattr(cls, "_fields"):
        importable = getattr(sys.modules.get(cls.__module__), cls.__name__, None) is cls
        if importable or cls.__bases__ != (tuple,) or "." in cls.__qualname__:
            return None
        return Token("named_tuple", (cls.__name__, cls._fields, tuple(obj)))
    if any(base.__name__ == "pybind11_object" for base in cls.__mro__) and not _pickles_itself(cls):
        members = _data_members(obj)
        if not members:
            raise Refused(f"{cls.__name__} is a native object with no data members")
        return Token("pybind11", fields=members)
    return None


def _pickles_itself(cls: Any) -> bool:
    return (
        hasattr(cls, "__setstate__")
        or cls.__reduce__ is not object.__reduce__
        or cls.__reduce_ex__ is not object.__reduce_ex__
    )


def _data_members(obj: object) -> dict[str, Any]:
    """Tell data from methods by how the class declares them, since data may be callable too."""
    members = dict(getattr(obj, "__dict__", {}))
    for name in dir(type(obj)):
        declared = inspect.getattr_static(type(obj), name)
        if not name.startswith("__") and inspect.isdatadescriptor(declared):
            members[name] = getattr(obj, name)
    return members


@functools.lru_cache(maxsize=64)
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields)


REHYDRATE = {
    "named_tuple": lambda data: _named_tuple_class(data[0], data[1])(*data[2]),
    "pybind11": lambda _: types.SimpleNamespace(),
    # This serves the rules that only edit an object's fields.
    "instance": lambda cls: cls.__new__(cls),
}
