"""Whether foreign code that ran in the compiler could tell one GPU from another.

It may take a tensor's device, pass it on, compare it with another's, read its type, and name it in
an error. Any other mention of a device ties the compile to its GPU.
"""

import ast
import functools
import linecache
import operator
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

from cachekit_plugins.common import gpu_text
from cachekit_plugins.fingerprints import references
from cachekit_plugins.fingerprints.live_objects import NATIVE_CALLABLES

_ASKS = re.compile(r"device(?!_types?$).|.device|^cuda$|stream|generator|pin_memory", re.IGNORECASE)
_NAMES_THE_ATTRIBUTE = re.compile(r"(\w+\.)*device(\.\w+)*|.*\{[\w.]*\.device.*")
_TAKE_A_DEVICE = frozenset(("device", "to"))
_NO_INDEX = (None, "cpu", "cuda", "meta")
_Function = ast.FunctionDef | ast.Lambda


def is_telling_text(text: str) -> bool:
    """It holds an index, or is the name by which a field, a keyword or a getter leads to one."""
    return ("device" in text and bool(_NAMES_THE_ATTRIBUTE.fullmatch(text))) or (
        "cuda" in text and gpu_text.has_an_index(text)
    )


def is_telling(held: Any) -> bool:
    """Whether code that holds this object could use it to name a GPU, or to ask for one."""
    torch, kind = sys.modules["torch"], type(held)
    if kind is torch.device or issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            return getattr(held, "device", held).index is not None
    if kind in (operator.attrgetter, operator.methodcaller):
        return "device" in repr(held) or "cuda" in repr(held) or "'to'" in repr(held)
    if issubclass(kind, (*NATIVE_CALLABLES, types.FunctionType, types.GetSetDescriptorType)):
        return held.__name__ in _TAKE_A_DEVICE or bool(_ASKS.search(held.__name__))
    return held is torch.device


@functools.lru_cache(maxsize=4096)
def may_ask(code: types.CodeType) -> bool:
    nested = list(references.nested_code(code))
    names = {name for it in nested for name in it.co_names}
    texts = {text for it in nested for text in _texts_in(it.co_consts)}
    words = {text for text in texts if text.isidentifier()} - {"cuda"}
    if any(map(_ASKS.search, names | words)) or any(map(gpu_text.has_an_index, texts)):
        return True
    if _TAKE_A_DEVICE.isdisjoint(names) and not any(map(is_telling_text, texts)):
        return False
    functions = _functions_of("".join(linecache.getlines(code.co_filename)))
    own = functions.get(code.co_firstlineno, [])
    return not own or not all(_Uses(function).are_harmless() for function in own)


def _texts_in(constants: tuple[Any, ...]) -> Iterator[str]:
    for constant in constants:
        if type(constant) is tuple:
            yield from _texts_in(constant)
        elif type(constant) is str:
            yield constant


@functools.lru_cache(maxsize=16)
def _functions_of(source: str) -> dict[int, list[_Function]]:
    """By their first lines, which are those of their decorators."""
    found: dict[int, list[_Function]] = {}
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        return found
    for node in nodes:
        if isinstance(node, _Function):
            first = [*getattr(node, "decorator_list", ()), node][0]
            found.setdefault(first.lineno, []).append(node)
    return found


class _Uses:
    """What one function does with devices."""

    def __init__(self, function: _Function) -> None:
        body = function.body if isinstance(function.body, list) else [function.body]
        self._edges: list[tuple[ast.AST, ast.AST]] = [(function, it) for it in body]
        for _, node in self._edges:
            self._edges += [(node, child) for child in _children_that_count(node)]
        self._variables: set[str] = set()
        bound = [
            (node.id, isinstance(parent, ast.Assign) and self._is_a_device(parent.value))
            for parent, node in self._edges
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        ]
        others = {it.arg for it in ast.walk(function) if isinstance(it, ast.arg)}
        others |= {name for name, is_a_device in bound if not is_a_device}
        self._variables = {name for name, _ in bound} - others

    def are_harmless(self) -> bool:
        return all(self._is_harmless(parent, node) for parent, node in self._edges)

    def _is_harmless(self, parent: ast.AST, node: ast.AST) -> bool:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return self._variables.isdisjoint(node.names)
        if isinstance(node, ast.Constant):
            return not (type(node.value) is str and is_telling_text(node.value))
        if isinstance(node, ast.keyword) and node.arg == "device":
            return self._has_no_index_of_its_own(node.value)
        if isinstance(node, ast.Attribute) and node.attr == "to":
            return isinstance(parent, ast.Call) and self._is_a_plain_move(parent, node)
        return not self._is_a_device(node) or self._only_passes_it_on(parent, node)

    def _is_a_device(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return node.id in self._variables and isinstance(node.ctx, ast.Load)
        is_named_so = isinstance(node, ast.Attribute) and node.attr == "device"
        return is_named_so and isinstance(node.ctx, ast.Load)  # type: ignore[attr-defined]

    def _has_no_index_of_its_own(self, node: ast.AST) -> bool:
        is_a_type = isinstance(node, ast.Attribute) and node.attr == "type"
        is_plain = isinstance(node, ast.Constant) and node.value in _NO_INDEX
        return is_plain or self._is_a_device(node.value if is_a_type else node)  # type: ignore[attr-defined]

    def _is_a_plain_move(self, call: ast.Call, method: ast.AST) -> bool:
        def is_a_dtype(argument: ast.AST) -> bool:
            return bool(re.fullmatch(r"[\w.]*dtype|torch\.\w+", ast.unparse(argument)))

        are_plain = all(is_a_dtype(it) or self._has_no_index_of_its_own(it) for it in call.args)
        return call.func is method and are_plain and all(it.arg for it in call.keywords)

    def _only_passes_it_on(self, parent: ast.AST, device: ast.AST) -> bool:
        if isinstance(parent, ast.Call):
            return device is not parent.func and getattr(parent.func, "attr", "") == "to"
        if isinstance(parent, ast.Compare):
            return all(map(self._is_a_device, (parent.left, *parent.comparators)))
        if isinstance(parent, ast.Assign):
            return all(getattr(it, "id", None) in self._variables for it in parent.targets)
        is_a_keyword = isinstance(parent, ast.keyword) and parent.arg == "device"
        return is_a_keyword or getattr(parent, "attr", "") == "type"


def _children_that_count(node: ast.AST) -> list[ast.AST]:
    """The message of an error is in no result."""
    if isinstance(node, ast.Raise):
        return []
    return [node.test] if isinstance(node, ast.Assert) else list(ast.iter_child_nodes(node))
