"""Notes what Dynamo and Inductor do while vLLM compiles one model."""

import contextlib
import re
import sys
import types
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from cachekit import Patches
from cachekit_plugins.common import gpu_text
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints.real_calls import Watch
from cachekit_plugins.layers.vllm.untraced_reads import LOOKUPS

PATCHES = Patches()
_SHOWS_FIELDS = re.compile(r"\b(_*[A-Z]\w*|namespace)\(\w+=")


@dataclass
class Compile:
    """What has been noted so far."""

    # This is the code that Dynamo has traced, by its id.
    codes: dict[int, types.CodeType] = field(default_factory=dict)
    # These are the attributes that it has asked of each module, by the module's name.
    module_reads: dict[str, set[str]] = field(default_factory=dict)
    lines: dict[str, set[int]] = field(default_factory=dict)  # It went through these, by file.
    names: set[str] = field(default_factory=set)  # Its texts held these, as for `getattr`.
    lookups: set[tuple[str, ...]] = field(default_factory=set)  # It asked what is installed.
    graphs: list[Any] = field(default_factory=list)  # Inductor has compiled these.
    watch: Watch = field(default_factory=Watch)  # It has the code that Dynamo ran for real.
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


@PATCHES.wrap("torch._dynamo.convert_frame:fullgraph_capture")
def _capture(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes the foreign code that Dynamo runs instead of tracing it."""
    if (noted := current.get()) is None:
        return original(*args, **kwargs)
    noted.watch.start()
    try:
        return original(*args, **kwargs)
    finally:
        noted.watch.stop()


def _ask_a_module(original: Any, self: Any, tx: Any, name: str) -> Any:
    """Notes an attribute that is asked of a module, which may compute it or lack it."""
    if (noted := current.get()) is None:
        return original(self, tx, name)
    noted.module_reads.setdefault(self.value.__name__, set()).add(name)
    # A reader calls a module's `__getattr__` too, and compares the result.
    with noted.watch.paused() if "__getattr__" in vars(self.value) else contextlib.nullcontext():
        return original(self, tx, name)


def _patch_where_defined(*methods: str) -> None:
    def has(method: str) -> Callable[[object, Any], bool]:
        return lambda _, misc: method in vars(misc.PythonModuleVariable)

    for method in methods:
        target = f"torch._dynamo.variables.misc:PythonModuleVariable.{method}"
        PATCHES.wrap(target, when=has(method))(_ask_a_module)


# Each supported release of torch has one or two of these.
_patch_where_defined("var_getattr", "tp_getattro_impl", "call_obj_hasattr")


@PATCHES.wrap("torch._dynamo.variables.functions:SkipFunctionVariable.call_function")
def _call_untraced(original: Any, self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Notes a question about what is installed, which a reader asks again."""
    if (noted := current.get()) and any(self.value is it for it in LOOKUPS.values()):
        constants = (it.as_python_constant() for it in args if it.is_python_constant())
        noted.lookups.add((self.value.__name__, *filter(None, constants)))
    return original(self, tx, args, kwargs)


@PATCHES.wrap("torch._dynamo.symbolic_convert:InstructionTranslatorBase.starts_line")
def _starts_line(original: Any, self: Any, lineno: int) -> None:
    """Notes the code and the lines that are traced. Dynamo's own list lacks code that raised."""
    if noted := current.get():
        noted.codes[id(self.f_code)] = self.f_code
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
