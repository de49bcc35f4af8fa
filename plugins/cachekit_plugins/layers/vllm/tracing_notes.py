"""Notes what Dynamo and Inductor do while vLLM compiles one model."""

import contextlib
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
_SHOWS_FIELDS = re.compile(r"\b(_*[A-Z]\w*|namespace)\(\w+=")


@dataclass
class Compile:
    """What has been noted so far."""

    codes: list[types.CodeType] = field(default_factory=list)  # Dynamo has traced these.
    lines: dict[str, set[int]] = field(default_factory=dict)  # It went through these, by file.
    names: set[str] = field(default_factory=set)  # Its texts held these, as for `getattr`.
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
    """Notes the lines that were traced."""
    if noted := current.get():
        noted.lines.setdefault(self.f_code.co_filename, set()).add(lineno)
    original(self, lineno)


@PATCHES.wrap("torch._dynamo.symbolic_convert:InliningInstructionTranslator.build_inline_tracer")
def _build_inline_tracer(
    original: Any, parent: Any, func: Any, args: Any, kwargs: Any, *more: Any, **options: Any
) -> Any:
    """Notes a traced function that is given a GPU."""
    if (noted := current.get()) and any(map(_holds_a_gpu, (*args, *kwargs.values()))):
        noted.way_to_the_gpu = f"{parent.f_code.co_name} passes a device to a function"
    return original(parent, func, args, kwargs, *more, **options)


def _holds_a_gpu(tracker: Any) -> bool:
    """It must not realize a lazy tracker, which would add a guard."""
    value = vars(tracker.unwrap()).get("value") if tracker.is_realized() else tracker.peek_value()
    return type(value) is sys.modules["torch"].device and bool(value.type == "cuda")


@PATCHES.wrap("torch._dynamo.variables.constant:ConstantVariable.__init__")
def _init_constant(original: Any, self: Any, value: Any, **kwargs: Any) -> None:
    """Notes the texts of a trace, of which some are computed and stand in no code."""
    if type(value) is str and (noted := current.get()):
        if value.isidentifier() or "{" in value:
            noted.names.update(re.findall(r"\w+", value))
        noted.has_shown_an_object |= bool(_SHOWS_FIELDS.search(value))
        if gpu_text.has_an_index(value):
            noted.way_to_the_gpu = "a text in its trace holds an index"
    original(self, value, **kwargs)
