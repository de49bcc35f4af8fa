"""Tells quickly which of many thousand containers have changed."""

import ctypes
import operator
import sys
from collections.abc import Collection
from itertools import chain, compress
from typing import Any

_GROUP_SIZE = 48
_value_of = operator.attrgetter("value")


def _version_tag(table: dict[Any, Any]) -> ctypes.c_uint64:
    """The counter of PEP 509, which follows the dict's length. The caller keeps the dict alive."""
    return ctypes.c_uint64.from_address(id(table) + object.__basicsize__ + 8)


def _has_version_tags() -> bool:
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 14):
        return False
    table = {"a": 1}
    tag = _version_tag(table)
    before, table["a"] = tag.value, 2
    return tag.value != before


_HAS_VERSION_TAGS = _has_version_tags()


def _views(container: Any) -> list[Collection[Any]]:
    if isinstance(container, dict):
        return [dict.keys(container), dict.values(container)]
    return [container]


def state_of(container: Any, *, is_of_an_instance: bool) -> object:
    """A value that changes with the container, and keeps none of its entries alive."""
    if _has_a_tag(container, is_of_an_instance):
        return _version_tag(container).value
    return list(map(id, chain.from_iterable(_views(container))))


def _has_a_tag(container: Any, is_of_an_instance: bool) -> bool:
    # Python 3.13 sets an instance's attribute without moving the tag of its dict.
    is_kept_up = _HAS_VERSION_TAGS and not (is_of_an_instance and sys.version_info >= (3, 13))
    return is_kept_up and isinstance(container, dict)


class _Group:
    """Containers that are compared together, by identity and without a loop in Python."""

    def __init__(self) -> None:
        self.labels: list[Any] = []
        self._views: list[Collection[Any]] = []
        self._lengths: list[int] = []
        self._held: list[Any] = []

    def add(self, container: Any, label: Any) -> None:
        views = _views(container)
        self.labels.append(label)
        self._views += views
        self._lengths += map(len, views)
        self._held += chain.from_iterable(views)

    def is_unchanged(self) -> bool:
        return list(map(len, self._views)) == self._lengths and all(
            map(operator.is_, chain.from_iterable(self._views), self._held)
        )


class ChangeCheck:
    """Watches containers, and gives the label of each that may have changed, once.

    Reading a dict's version tag is ten times as fast as comparing its entries, which has to touch
    each of them in memory.
    """

    def __init__(self) -> None:
        self._labels: list[Any] = []
        self._tags: list[ctypes.c_uint64] = []
        self._versions: list[int] = []
        self._groups = [_Group()]

    def add(self, container: Any, label: Any, *, is_of_an_instance: bool) -> None:
        """`label` has to hold the container alive."""
        if _has_a_tag(container, is_of_an_instance):
            self._labels.append(label)
            self._tags.append(tag := _version_tag(container))
            self._versions.append(tag.value)
        else:
            if len(self._groups[-1].labels) >= _GROUP_SIZE:
                self._groups.append(_Group())
            self._groups[-1].add(container, label)

    def take_changed(self) -> list[Any]:
        """These are no longer watched. They include the rest of each group that has changed."""
        taken: list[Any] = []
        if (versions := list(map(_value_of, self._tags))) != self._versions:
            same = list(map(operator.eq, versions, self._versions))
            taken += compress(self._labels, map(operator.not_, same))
            self._labels = list(compress(self._labels, same))
            self._tags = list(compress(self._tags, same))
            self._versions = list(compress(versions, same))
        groups, self._groups = self._groups, []
        for group in groups:
            if group.is_unchanged():
                self._groups.append(group)
            else:
                taken += group.labels
        self._groups = self._groups or [_Group()]
        return taken
