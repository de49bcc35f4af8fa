"""What a function's bytecode reads from outside itself, as dotted names such as `helpers.scale`."""

import collections
import dis
import functools
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
# From Python 3.11 on, the lowest bit of the argument of `LOAD_GLOBAL` is a flag.
_SHIFT_OF_A_GLOBAL = {
    dis.opmap[name]: int(name == "LOAD_GLOBAL" and sys.version_info >= (3, 11))
    for name in _GLOBALS
    if name in dis.opmap
}
_NO_EFFECT = ("EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP")
_UNORDERED = ("add", "discard", "remove", "update", "isdisjoint", "issubset", "issuperset")
_TESTS = re.compile(r"CONTAINS_OP|TO_BOOL|UNARY_NOT|POP_JUMP_\w*IF_(TRUE|FALSE)")
_ADD = ("append", "add", "extend", "update")
_STORE_AN_ITEM = ("STORE_SUBSCR", "COPY", "DUP_TOP_TWO")  # The last two start `table[key] += 1`.
_IN_PLACE = re.compile(r"[-+*|]=")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


class Import(NamedTuple):
    """An `import` statement inside a function."""

    module: str
    members: tuple[str, ...] | None
    level: int


class Reference(NamedTuple):
    """One load of a global, a free variable or an import, with the attributes taken from it."""

    root: str | Import
    is_global: bool
    attributes: tuple[str, ...]
    line: int
    is_called_bare: bool  # It is at once called, with no arguments.
    only_membership: bool  # Nothing is done with it that would show the order of a set.
    literal: str | None  # It is at once called or indexed with this string.
    only_presence: bool  # It is only compared with None.
    probed: str | None  # It is only asked, by `hasattr`, whether it has this attribute.
    is_unused: bool = False  # It is an import whose function does nothing with the name.


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for const in code.co_consts:
        if isinstance(const, types.CodeType):
            yield from nested_code(const)


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """Return the globals that the code and its nested code load, except names that start `__`."""
    # `dis` would make an object of each instruction, at ten times the cost.
    loaded = set()
    for nested in nested_code(code):
        extended, raw = 0, nested.co_code
        for opcode, byte in zip(raw[::2], raw[1::2], strict=True):
            if (shift := _SHIFT_OF_A_GLOBAL.get(opcode)) is not None:
                loaded.add(nested.co_names[(extended | byte) >> shift])
            extended = (extended | byte) << 8 if opcode == dis.EXTENDED_ARG else 0
    return tuple(sorted(name for name in loaded if not name.startswith("__")))


@functools.lru_cache(maxsize=4096)
def references(code: types.CodeType) -> list[Reference]:
    """Return the references of the code and of its nested code, in the order of the bytecode."""
    steps = _steps(code)
    imported = _imported_names(steps)
    lines = _lines(code)
    used = {name for step in steps for name in _loaded_names(step)}
    found = []
    for index, step in enumerate(steps):
        if step.opname.startswith("STORE_") and (name := _names(step)[0]) in imported:
            # Other functions may use a global, and an import may be there only for its effect.
            is_a_global = step.opname == "STORE_GLOBAL"
            for statement, path in imported[name] if is_a_global or name not in used else ():
                bare = (False, False, None, not is_a_global, None)
                found.append(Reference(statement, False, path, lines[index], *bare, True))
        names = _loaded_names(step)
        for name in names:
            roots: list[tuple[str | Import, tuple[str, ...]]] = [*imported.get(name, ())]
            is_global = step.opname in _GLOBALS
            if is_global or name in code.co_freevars:
                roots.append((name, ()))
            # One instruction may load two names, and what follows it applies to the last.
            after = steps[index + 1 :] if roots and name == names[-1] else []
            count = next((n for n, later in enumerate(after) if later.opname not in _ATTRIBUTES), 0)
            taken, use = tuple(later.argval for later in after[:count]), after[count : count + 4]
            uses = (
                lines[index],
                bool(use) and use[0].opname.startswith("CALL") and use[0].arg == 0,
                _hides_order(steps, index, index + count),
                _literal(use),
                _tests_for_none(use),
                _probed(steps[index - 1], use),
            )
            found += [Reference(root, is_global, path + taken, *uses) for root, path in roots]
    return found


@functools.lru_cache(maxsize=4096)
def builds_sets(code: types.CodeType) -> bool:
    """Whether it makes a set and may depend on its order."""
    steps = _steps(code)
    shown = {
        name
        for index, step in enumerate(steps)
        for name in _loaded_names(step)
        if name != _loaded_names(step)[-1] or not _hides_order(steps, index, index)
    }
    for index, step in enumerate(steps):
        is_a_call = step.opname in _GLOBALS and step.argval in ("set", "frozenset")
        is_a_constant = step.opname in _CONSTANTS and type(step.argval) is frozenset
        if is_a_call or is_a_constant or step.opname == "BUILD_SET":
            end = _end_of_set(steps, index, is_a_call)
            is_kept_in_a_local = steps[end + 1].opname in ("STORE_FAST", "STORE_DEREF")
            if is_kept_in_a_local and steps[end + 1].argval not in (*shown, *code.co_freevars):
                continue
            if steps[end + 1].opname != "CONTAINS_OP":
                return True
    return False


@functools.lru_cache(maxsize=4096)
def shows_order_of(code: types.CodeType) -> frozenset[str]:
    """The attributes that it uses in a way that would show their order, if they are sets."""
    steps = _steps(code)
    shown = {
        step.argval
        for index, step in enumerate(steps)
        if step.opname in _ATTRIBUTES and not _hides_order(steps, _start_of(steps, index), index)
    }
    return frozenset(
        shown
        | {step.argval for step in steps if type(step.argval) is str and step.opname in _CONSTANTS}
    )


@functools.lru_cache(maxsize=4096)
def consulted_names(code: types.CodeType) -> frozenset[str]:
    """The attributes and variables that it reads for more than to count in them or add to them."""
    steps = _steps(code)
    reads: collections.Counter[str] = collections.Counter()
    for index, step in enumerate(steps[:-1]):
        is_an_attribute = step.opname in _ATTRIBUTES
        following = steps[index + 1 : index + 4]
        is_added_to = following[0].opname in _ATTRIBUTES and following[0].argval in _ADD
        is_stored_in = any(later.opname in _STORE_AN_ITEM for later in following[1:2])
        if not is_added_to and not is_stored_in:
            reads.update([step.argval] if is_an_attribute else _loaded_names(step))
        if step.opname.startswith("INPLACE_") or _IN_PLACE.fullmatch(step.argrepr):
            store = next((later for later in following if later.opname.startswith("STORE_")), None)
            reads.subtract(_names(store)[:1] if store else ())
    return frozenset(+reads)


def _end_of_set(steps: Sequence[dis.Instruction], index: int, is_a_call: bool) -> int:
    """The last instruction of a literal, or of a call with no argument or one that is a name."""
    if not is_a_call:
        following = [step.opname for step in steps[index + 1 : index + 3]]
        is_from_a_constant = following == ["LOAD_CONST", "SET_UPDATE"]
        return index + (2 if is_from_a_constant else following[0] == "SET_UPDATE")
    for count in (0, 1):
        if steps[index + count + 1].opname.startswith("CALL"):
            return index + count + 1 if steps[index + count + 1].arg == count else index
    return index


def _start_of(steps: Sequence[dis.Instruction], index: int) -> int:
    while steps[index].opname in _ATTRIBUTES:
        index -= 1
    return index


def _hides_order(steps: Sequence[dis.Instruction], first: int, last: int) -> bool:
    """Whether the value that these instructions load is only tested, added to or sorted."""
    before, after = steps[first - 1], steps[last + 1]
    is_method = after.opname in _ATTRIBUTES and after.argval in _UNORDERED
    if is_method or _TESTS.fullmatch(after.opname):
        return True
    is_sole_argument = after.opname in ("CALL", "CALL_FUNCTION") and after.arg == 1
    return is_sole_argument and before.opname in _GLOBALS and before.argval in ("len", "sorted")


def _lines(code: types.CodeType) -> list[int]:
    """The line of each of `_steps`."""
    lines = []
    for nested in nested_code(code):
        starts, line = dict(dis.findlinestarts(nested)), nested.co_firstlineno
        for step in dis.get_instructions(nested):
            line = starts.get(step.offset) or line
            lines += [] if step.opname in _NO_EFFECT else [line]
    return lines


@functools.lru_cache(maxsize=4096)
def assigned_free_variables(code: types.CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in _steps(code) if step.opname == "STORE_DEREF")


def _steps(code: types.CodeType) -> list[dis.Instruction]:
    # Only Python 3.11 and 3.12 have an instruction of its own for the keywords of a call.
    return [
        step._replace(opname="LOAD_CONST", argval=nested.co_consts[step.arg or 0])
        if step.opname == "KW_NAMES"
        else step
        for nested in nested_code(code)
        for step in dis.get_instructions(nested)
        if step.opname not in _NO_EFFECT
    ]


def _names(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if type(step.argval) is tuple else (step.argval,)


def _loaded_names(step: dis.Instruction) -> tuple[str, ...]:
    if step.opname == "STORE_FAST_LOAD_FAST":
        return _names(step)[1:]
    is_variable = step.opname.startswith("LOAD_FAST") or step.opname.endswith("DEREF")
    is_load = step.opname in _GLOBALS or (is_variable and step.opname.startswith("LOAD"))
    return _names(step) if is_load else ()


def _imported_names(
    steps: Sequence[dis.Instruction],
) -> dict[str, list[tuple[Import, tuple[str, ...]]]]:
    """What the `import` statements inside the function bind to each name."""
    bound: dict[str, list[tuple[Import, tuple[str, ...]]]] = {}
    for index, step in enumerate(steps):
        if step.opname != "IMPORT_NAME":
            continue
        statement = Import(step.argval, steps[index - 1].argval, steps[index - 2].argval)
        path: tuple[str, ...] = ()
        names_left = len(statement.members or [None])
        for later in steps[index + 1 :]:
            if later.opname == "IMPORT_FROM":
                path += (later.argval,)
            elif later.opname.startswith("STORE_"):
                bound.setdefault(_names(later)[0], []).append((statement, path))
                path, names_left = (), names_left - 1
                if not names_left:
                    break
    return bound


def _tests_for_none(use: Sequence[dis.Instruction]) -> bool:
    names = [step.opname for step in use[:2]]
    if names == ["LOAD_CONST", "IS_OP"]:
        return use[0].argval is None
    return bool(names) and names[0].startswith("POP_JUMP") and names[0].endswith("_NONE")


def _probed(before: dis.Instruction, use: Sequence[dis.Instruction]) -> str | None:
    if before.opname not in _GLOBALS or before.argval != "hasattr" or len(use) < 2:
        return None
    is_literal = use[0].opname in _CONSTANTS and type(use[0].argval) is str
    return (
        use[0].argval
        if is_literal and use[1].opname.startswith("CALL") and use[1].arg == 2
        else None
    )


def _literal(use: Sequence[dis.Instruction]) -> str | None:
    count = next((n for n, step in enumerate(use) if step.opname not in _CONSTANTS), 0)
    if not count or type(use[0].argval) is not str:
        return None
    end, last = use[count], use[count - 1].argval
    has_keywords = end.arg == count - 1 and type(last) is tuple
    is_positional = len(last) < count - 1 if has_keywords else end.arg == count
    is_call = end.opname.startswith("CALL") and is_positional
    is_index = count == 1 and (end.opname == "BINARY_SUBSCR" or end.argrepr == "[]")
    return use[0].argval if is_call or is_index else None
