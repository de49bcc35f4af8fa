"""The names that Dynamo adds to the user's globals, for its bytecode and its guards to use."""

import builtins
import collections
import sys
import types
import uuid
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cachekit_plugins.traces.objects import name_of_global, stable_name
from cachekit_plugins.traces.recording import Attempt
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace

_PREFIXES = {"graph": "__compiled_fn", "builtins": "__builtins_dict__", "resume": "__resume_at"}


class GeneratedGlobal(NamedTuple):
    """A global that Dynamo has added for its bytecode."""

    # It is "graph", "builtins", "module", "class", "resume", "object", "optimizer" or "constant".
    # A function's globals are a named tuple's "scope", a module's "members", or other "globals".
    kind: str
    value: Any = None


def classify(attempt: Attempt, scope: Mapping[str, Any]) -> dict[str, GeneratedGlobal]:
    constants = attempt.constant_names.items()
    return {
        name: _classify(name, value, attempt, scope) for name, value in attempt.made_globals.items()
    } | {name: GeneratedGlobal("constant", place) for name, place in constants}


def _classify(name: str, value: Any, attempt: Attempt, scope: Mapping[str, Any]) -> GeneratedGlobal:
    if name.startswith(_PREFIXES["graph"]):
        return GeneratedGlobal("graph")
    if value is vars(builtins):
        return GeneratedGlobal("builtins")
    if isinstance(value, types.ModuleType) and sys.modules.get(value.__name__) is value:
        return GeneratedGlobal("module", value.__name__)
    if type(value) is dict and (tuple_name := _tuple_whose_scope_it_is(value)):
        return GeneratedGlobal("scope", tuple_name)
    if type(value) is dict and (module := _module_whose_members_they_are(value)):
        return GeneratedGlobal("members", module)
    if type(value) is dict and id(value) in attempt.scopes:
        return GeneratedGlobal("globals")
    if isinstance(value, type) and (class_name := name_of_global(value)):
        return GeneratedGlobal("class", class_name)
    if isinstance(value, type | types.FunctionType | types.ModuleType) and not name.startswith(
        "__resume"
    ):
        return GeneratedGlobal("object", value)
    if type(value) is weakref.ref and id(value()) in attempt.optimizers:
        return GeneratedGlobal("optimizer", list(attempt.optimizers).index(id(value())))
    if id(value) in attempt.resumes:
        return GeneratedGlobal("resume", value)
    if name.startswith(_PREFIXES["resume"]) and type(value) is types.FunctionType:
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        is_ours = value.__globals__ is scope or any(value is scope for value in held)
        for code in (value.__code__, *held) if is_ours else ():
            if id(code) in attempt.resumes:
                return GeneratedGlobal("resume", code)
    elif name.startswith("__torch") and name not in attempt.output.installed_globals:
        return GeneratedGlobal("object", value)
    raise UncacheableTrace(
        SkipReason.UNPORTABLE_GLOBAL,
        f"its bytecode refers to a {stable_name(value)} of this process",
    )


def _module_whose_members_they_are(scope: dict[str, Any]) -> str | None:
    """A module may give itself another name, as the one behind `collections.abc` does."""
    modules = (item for item in list(sys.modules.items()) if type(item[1]) is types.ModuleType)
    return next((name for name, module in modules if vars(module) is scope), None)


def scope_of_a_tuple(name: str) -> dict[str, Any]:
    """The globals of a named tuple's generated `__new__`, which are alike for all of that name."""
    scope: dict[str, Any] = collections.namedtuple(name, ()).__new__.__globals__
    return scope


def _tuple_whose_scope_it_is(scope: dict[str, Any]) -> str:
    prefix, _, name = str(scope.get("__name__")).partition("_")
    return name if prefix == "namedtuple" and scope == scope_of_a_tuple(name) else ""


def fresh_names(kinds: Sequence[str]) -> list[str]:
    """Make unique names, as a trace may load twice, and of one length, as guards sort by that."""
    token = uuid.uuid4().hex[:12]
    return [f"{_PREFIXES.get(kind, '__made')}_{n:03}_{token}" for n, kind in enumerate(kinds)]


def resume_function(name: str, code: types.CodeType, scope: dict[str, Any]) -> Any:
    """Wrap a resume function's code in the form that Dynamo's bytecode expects."""
    output = torch._dynamo.output_graph.OutputGraph
    if not hasattr(output, "install_resume_function_global"):
        return code if code.co_freevars else types.FunctionType(code, scope, name)
    made: dict[str, Any] = {}
    receiver = types.SimpleNamespace(install_global_unsafe=made.__setitem__)
    output.install_resume_function_global(receiver, name, code, scope)
    return made[name]


class Installation:
    """Names put into a frame's globals, all of which go again unless they are kept."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self._scope = scope
        self._aliases: list[str] = []
        self._cleanups: list[Any] = []

    def add(self, name: str, value: object) -> None:
        self._cleanups.append(torch._dynamo.utils.CleanupHook.create(self._scope, name, value))

    def add_alias(self, alias: str, module: object) -> None:
        if alias not in self._scope:
            self._scope[alias] = module
            self._aliases.append(alias)
        elif self._scope[alias] is not module:
            raise LookupError(f"{alias} stands for another module")

    def keep_as_long_as(self, code: types.CodeType) -> None:
        """Keep the names for as long as `code` lives. Aliases stay, as frames share them."""
        torch._dynamo.utils.CleanupManager.instance[code] = self._cleanups
        self._aliases, self._cleanups = [], []

    def undo(self) -> None:
        while self._cleanups:
            self._cleanups.pop()()
        while self._aliases:
            del self._scope[self._aliases.pop()]
