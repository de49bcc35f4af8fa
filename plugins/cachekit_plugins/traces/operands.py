"""What a reader must check of the operands, once Dynamo has folded a call or an operator."""

import collections
import contextlib
import itertools
import re
import sys
import traceback
import types
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from cachekit_plugins.traces import set_order, trackers
from cachekit_plugins.traces.objects import ATOMS
from cachekit_plugins.traces.recording import Attempt
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace
from cachekit_plugins.traces.variable_kinds import name_of

_CONTAINERS = (dict, list, tuple, set, frozenset, collections.deque)
# These are the names of builtins, and in capitals those of instructions.
_SHOW_ALL = frozenset("str repr ascii format mod FORMAT CONVERT".split())  # noqa: SIM905
_COMPARE = frozenset("eq ne contains COMPARE CONTAINS".split())  # noqa: SIM905
_ORDER = frozenset("lt le gt ge min max sorted sum ORDER".split())  # noqa: SIM905
_TAKE_ADDRESSES = _COMPARE | {"getitem", "setitem", "delitem", "IS_OP", "is_", "is_not"}
_SORTS = re.compile("sort|min_max")
_OF_THIS_PROCESS = re.compile(r" at 0x[0-9a-f]{6}|<module '.*' from ")


def is_a_value(result: Any) -> bool:
    """Whether it has been worked out while tracing, and not merely been fetched."""
    if result is None or result.source is not None:
        return False
    is_a_constant = trackers.is_constant(result) and trackers.real_value(result) is not None
    return is_a_constant or name_of(type(result)) == "FakeId"


def note_operands(attempt: Attempt, name: str, result: Any, operands: Any) -> None:
    values = list(map(trackers.real_value, operands))
    is_a_span = any(name_of(type(it)) in ("Slice", "Range") for it in operands)
    if attempt.addresses and (is_a_span or name not in _TAKE_ADDRESSES):
        # A container of addresses may be copied or gone through, as long as it yields no value.
        reads_items = is_a_span or name in _ORDER or is_a_value(result)
        if any(_holds_an_address(attempt, it, at_any_depth=reads_items) for it in operands):
            raise _address_escapes()
    if not is_a_value(result):
        return
    if name in ("IS_OP", "is_", "is_not"):
        _require_settled_identity(*values)
        return
    text = trackers.real_value(result)
    if name in _SHOW_ALL and type(text) is str and _OF_THIS_PROCESS.search(text):
        raise UncacheableTrace(
            SkipReason.CONSTANT_RESULT, "it turns an address or a module's path into text"
        )
    if name in _SHOW_ALL and any(map(_holds_a_set_in_any_order, operands)):
        raise UncacheableTrace(SkipReason.SET_ORDER, "it turns a set into text")
    depth = 4 if name in _SHOW_ALL or name in _COMPARE or name in _ORDER else 0
    for operand in operands if trackers.is_constant(result) else ():
        for obj in trackers.objects_in(operand, depth):
            is_by_identity = type(obj).__eq__ is object.__eq__  # type: ignore[comparison-overlap]
            has_sources = isinstance(obj, _CONTAINERS) and name not in _SHOW_ALL
            if not (has_sources or (name in _COMPARE and is_by_identity)):
                attempt.folded[id(obj)] = obj


def _holds_an_address(attempt: Attempt, tracker: Any, *, at_any_depth: bool = True) -> bool:
    waiting, seen = [tracker], set()
    for each in waiting:
        if id(each) in seen:
            continue
        seen.add(id(each))
        value = trackers.real_value(each)
        numbers = tree_leaves(value) if type(value) is tuple and at_any_depth else [value]
        if any(type(it) is int and it in attempt.addresses for it in numbers):
            return True
        waiting += (trackers.items_of(each) or ()) if at_any_depth else ()
    return False


def _holds_a_set_in_any_order(tracker: Any, depth: int = 4) -> bool:
    if type(value := trackers.real_value(tracker)) is frozenset:
        return not set_order.has_a_fixed_order(value)
    if name_of(type(tracker := trackers.realized(tracker))) in ("Set", "Frozenset"):
        return not set_order.is_in_a_fixed_order(tracker)
    items = trackers.items_of(tracker) or ()
    return depth > 0 and any(_holds_a_set_in_any_order(item, depth - 1) for item in items)


def _address_escapes() -> UncacheableTrace:
    return UncacheableTrace(
        SkipReason.CONSTANT_RESULT, "it computes with a result of id() or hash()"
    )


def _require_settled_identity(one: Any, other: Any) -> None:
    """Whether two equal strings or numbers are one object is an accident of the process."""
    is_shared = type(one) is int and -5 <= one <= 256
    if type(one) is type(other) in (str, bytes, float, int) and one == other and not is_shared:
        raise UncacheableTrace(
            SkipReason.CONSTANT_RESULT, "it compares equal values with `is`", "Use =="
        )


def note_address(attempt: Attempt, name: str, subject: Any, result: Any) -> None:
    """It may be a key, and be compared for equality. A sort compares its keys out of sight."""
    with contextlib.suppress(LookupError):
        is_of_values = name == "hash" and not _holds_an_address(attempt, subject)
        if is_of_values and set_order.has_the_same_hash_everywhere(trackers.plain_value(subject)):
            return
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
    if any(map(_SORTS.search, itertools.takewhile("_compile".__ne__, callers))):
        raise _address_escapes()
    attempt.addresses.add(trackers.real_value(result))


def note_truth(attempt: Attempt, operand: Any) -> None:
    """A class that is written in C decides this without a call that could be noticed."""
    obj = trackers.upcoming_value(operand)
    methods = (getattr(type(obj), name, None) for name in ("__bool__", "__len__"))
    is_native = any(type(method) is types.WrapperDescriptorType for method in methods)
    is_guarded = type(obj) in ATOMS or issubclass(type(obj), (*_CONTAINERS, torch.Tensor))
    if is_native and not is_guarded and not trackers.is_new(operand):
        attempt.folded[id(obj)] = obj
