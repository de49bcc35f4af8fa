"""Notes what Dynamo and Inductor do while vLLM compiles one model."""

import contextlib
import inspect
import re
import sys
import types
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from cachekit import Patches
from cachekit_plugins.common import gpu_text
from cachekit_plugins.common.context import setting

PATCHES = Patches()
_SHOWS_FIELDS = re.compile(r"\b[A-Z]\w*\(\w+=")


@dataclass
class Compile:
    """What has been noted so far."""

    codes: list[types.CodeType] = field(default_factory=list)  # Dynamo has traced these.
    lines: dict[str, set[int]] = field(default_factory=dict)  # It went through these, by file.
    graphs: list[Any] = field(default_factory=list)  # Inductor has compiled these.
    way_to_the_gpu: str = ""  # This says how the traced code may have learnt the index.
    has_shown_an_object: bool = False  # Dynamo has made its text, from fields that no code names.


current: ContextVar[Compile | None] = ContextVar("cachekit_vllm", default=None)


def taken(noted: Compile) -> contextlib.AbstractContextManager[Any]:
    return setting(current, noted)


@PATCHES.wrap("torch._inductor.output_code:CompiledFxGraph.post_compile")
def _post_compile(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes each graph that is compiled for the model."""
    if noted := current.get():
        noted.graphs.append(self)
    return original(self, *args, **kwargs)


@PATCHES.wrap("torch._dynamo.package:SourceInfo.add_code")
def _add_code(original: Any, self: Any, code: types.CodeType) -> None:
    """Notes the code that was traced."""
    if noted := current.get():
        noted.codes.append(code)
    original(self, code)


@PATCHES.wrap("torch._dynamo.symbolic_convert:InstructionTranslatorBase.starts_line")
def _starts_line(original: Any, self: Any, lineno: int) -> None:
    """Notes the lines that were traced, and a function that was given a GPU."""
    if noted := current.get():
        code = self.f_code
        noted.lines.setdefault(code.co_filename, set()).add(lineno)
        names, rest, keywords = inspect.getargs(code)
        given = (self.symbolic_locals.get(name) for name in (*names, rest, keywords))
        if any(_holds_a_gpu(tracker) for tracker in given if tracker is not None):
            noted.way_to_the_gpu = f"{code.co_name} is given a device"
    original(self, lineno)


def _holds_a_gpu(tracker: Any, depth: int = 1) -> bool:
    """It must not realize a lazy tracker, which would add a guard."""
    fields = vars(tracker.unwrap()) if tracker.is_realized() else {"value": tracker.peek_value()}
    value, items = fields.get("value"), fields.get("items") if depth else None
    if type(value) is sys.modules["torch"].device:
        return getattr(value, "index", None) is not None
    items = list(items.values()) if isinstance(items, dict) else items
    return type(items) is list and any(_holds_a_gpu(item, 0) for item in items)


@PATCHES.wrap("torch._dynamo.variables.constant:ConstantVariable.__init__")
def _init_constant(original: Any, self: Any, value: Any, **kwargs: Any) -> None:
    """Notes the texts that Dynamo makes by running real code."""
    if type(value) is str and (noted := current.get()):
        noted.has_shown_an_object |= bool(_SHOWS_FIELDS.search(value))
        if gpu_text.has_an_index(value):
            noted.way_to_the_gpu = "a text in its trace holds an index"
    original(self, value, **kwargs)
