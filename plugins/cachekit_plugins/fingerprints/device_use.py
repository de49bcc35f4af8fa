"""Whether foreign code that ran in the compiler could tell one GPU from another.

It may compute with tensors and numbers, take a tensor's device, pass that on to torch, compare it,
read its type, and name it in an error. Anything else ties the compile to its GPU, since even the
text of a tensor shows the index.
"""

import ast
import functools
import linecache
import operator
import re
import sys
import types
from collections.abc import Iterable, Iterator, Set
from typing import Any

from cachekit_plugins.common import gpu_text
from cachekit_plugins.fingerprints import custom_ops, libraries, references
from cachekit_plugins.fingerprints.live_objects import ATOMS, NATIVE_CALLABLES

_ASKS = re.compile(
    r"device(?!_types?$).|.device|^cuda$|stream|generator|pin_memory|^format|^__", re.IGNORECASE
)
# Dynamo cannot turn a tensor into text, so traced code reaches an index only by these.
_ASKS_WHEN_TRACED = re.compile(
    r"(get|current|default)_?(device|stream)|^device_(of|index)$|^(cuda|accelerator)$|Stream|Generator"
)
_COMPUTES = re.compile(
    r"""
    builtins\.(abs|all|any|bool|divmod|enumerate|float|int|isinstance|len|list|max|min|pow|range)
    | builtins\.(reversed|round|slice|sum|tuple|zip|\w+Error) | math\.\w+
    | torch\.(_C\._(nn|fft|linalg|special)\.|(nn\.)?functional\.)?\w+ | torch\.library\.get_ctx
    """,
    re.VERBOSE,
)
_NAMES_THE_ATTRIBUTE = re.compile(r"(\w+\.)*device(\.\w+)*|.*\{[\w.]*\.device.*")
_OF_GPUS = ("torch.cuda", "torch.accelerator")
_TAKE_A_DEVICE = frozenset(("device", "to"))
_NO_INDEX = (None, "cpu", "cuda", "meta")
_NOT_FOLLOWED = (ast.Global, ast.Nonlocal, ast.Try, ast.With, ast.FormattedValue, ast.ClassDef)
_Function = ast.FunctionDef | ast.Lambda


def is_telling_text(text: str) -> bool:
    """It holds an index, or could format one, or names a field or a keyword that leads to one."""
    return (
        "%" in text
        or ("device" in text and bool(_NAMES_THE_ATTRIBUTE.fullmatch(text)))
        or ("cuda" in text and gpu_text.has_an_index(text))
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


def only_computes(named: Any) -> bool:
    """Whether code can name this global without a way to a GPU's index."""
    torch, kind = sys.modules["torch"], type(named)
    if kind in (tuple, list):
        return all(map(only_computes, named))
    if kind in (*ATOMS, torch.dtype, torch.layout, torch.memory_format) or custom_ops.is_operator(
        named
    ):
        return True
    if kind is types.FunctionType and not libraries.is_library_function(named):
        return True  # A user's function is checked separately, if it has run.
    if kind is torch._library.custom_ops.CustomOpDef:
        return True
    is_named = issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType)
    return is_named and bool(_COMPUTES.fullmatch(f"{named.__module__}.{named.__name__}"))


@functools.lru_cache(maxsize=4096)
def may_ask(code: types.CodeType) -> bool:
    nested = list(references.nested_code(code))
    names = {name for it in nested for name in it.co_names}
    texts = {text for it in nested for text in _texts_in(it.co_consts)}
    words = {text for text in texts if text.isidentifier()} - {"cuda"}
    if any(map(_ASKS.search, names | words)) or any(map(gpu_text.has_an_index, texts)):
        return True
    own = _source_of(code)
    return not own or not all(_Uses(function).are_harmless() for function in own)


def may_ask_when_traced(code: types.CodeType, lines: Set[int]) -> bool:
    """`lines` are those of its file that Dynamo went through."""
    nested = list(references.nested_code(code))
    words = (word for it in nested for word in (*it.co_names, *_texts_in(it.co_consts)))
    if not any(tells_traced_code(word) or word == "cuda" for word in words):
        return False
    own = _source_of(code)
    return not own or not all(_TracedUses(function, lines).are_harmless() for function in own)


def tells_traced_code(text: str) -> bool:
    """Whether it holds an index, or names something that leads traced code to one."""
    is_a_name = text.isidentifier() and text != "cuda" and _ASKS_WHEN_TRACED.search(text)
    return bool(is_a_name or re.search(r"\bdevice\b", text)) or gpu_text.has_an_index(text)


def asks_when_traced(function: Any) -> bool:
    """Whether this function or class of torch's gives traced code a device or an index."""
    name = function.__name__
    is_of_gpus = str(getattr(function, "__module__", "")).startswith(_OF_GPUS)
    return name == "device" or is_of_gpus or bool(_ASKS_WHEN_TRACED.search(name))


def _source_of(code: types.CodeType) -> list[_Function]:
    functions = _functions_of("".join(linecache.getlines(code.co_filename)))
    return functions.get(code.co_firstlineno, [])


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
        self._edges: list[tuple[ast.AST, ast.AST]] = [
            (function, it) for it in filter(self._may_run, body)
        ]
        for _, node in self._edges:
            self._edges += [(node, it) for it in filter(self._may_run, self._children(node))]
        self._parents = {node: parent for parent, node in self._edges}
        self._variables: set[str] = set()
        bound = [
            (node.id, isinstance(parent, ast.Assign) and self._is_a_device(parent.value))
            for parent, node in self._edges
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
        ]
        others = {it.arg for it in ast.walk(function) if isinstance(it, ast.arg)}
        others |= {name for name, is_a_device in bound if not is_a_device}
        self._variables = {name for name, _ in bound} - others
        self._locals = self._variables | others

    def are_harmless(self) -> bool:
        return all(self._is_harmless(parent, node) for parent, node in self._edges)

    def _may_run(self, node: ast.AST) -> bool:
        """The message of an error is in no result, since nothing here catches one."""
        return not isinstance(node, ast.Raise)

    @staticmethod
    def _children(node: ast.AST) -> Iterable[ast.AST]:
        return [node.test] if isinstance(node, ast.Assert) else ast.iter_child_nodes(node)

    def _is_harmless(self, parent: ast.AST, node: ast.AST) -> bool:
        if isinstance(node, _NOT_FOLLOWED) or "device" in getattr(node, "kwd_attrs", ()):
            return False
        if isinstance(node, ast.Attribute) and node.attr == "device":
            # Only a local's `.device` is known to be the graph's GPU.
            owner = re.split(r"\W", ast.unparse(node))[0]
            if owner not in self._locals or not isinstance(node.ctx, ast.Load):
                return False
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
        if isinstance(parent, ast.keyword) and parent.arg == "device":
            callee = ast.unparse(getattr(self._parents[parent], "func", parent))
            return bool(re.fullmatch(r"torch\.[\w.]+|.+\.(to|new_\w+)", callee))
        return getattr(parent, "attr", "") == "type"


class _TracedUses(_Uses):
    """What Dynamo has traced of one function. Where it puts its tensors shows in the graph."""

    def __init__(self, function: _Function, lines: Set[int]) -> None:
        self._lines = lines
        self._is_whole = not self._has_a_traced_line(function)
        super().__init__(function)

    def _has_a_traced_line(self, node: ast.stmt | ast.expr) -> bool:
        return not self._lines.isdisjoint(range(node.lineno, (node.end_lineno or 0) + 1))

    def _may_run(self, node: ast.AST) -> bool:
        has_code = isinstance(node, ast.stmt) and not isinstance(node, ast.Global | ast.Nonlocal)
        return self._is_whole or not has_code or self._has_a_traced_line(node)  # type: ignore[arg-type]

    def _is_harmless(self, parent: ast.AST, node: ast.AST) -> bool:
        if isinstance(node, ast.Constant):
            return not (type(node.value) is str and tells_traced_code(node.value))
        names = (getattr(node, field, None) for field in ("attr", "id", "name", "module"))
        if any(_ASKS_WHEN_TRACED.search(name) for name in names if type(name) is str):
            return False
        is_in_the_graph = isinstance(node, ast.keyword) or getattr(node, "attr", "") == "to"
        is_followed = isinstance(node, ast.Try | ast.With | ast.FormattedValue)
        return is_in_the_graph or is_followed or super()._is_harmless(parent, node)
