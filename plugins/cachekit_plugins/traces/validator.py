"""All that must be as it was for a trace to be right here.

The writer and each reader run this same code on their own live objects. The writer keeps a digest
of each line, and a reader stops at the first that differs. The cheap lines come first.
"""

import dataclasses
import hashlib
import importlib
import json
import os
import re
import sys
import types
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from cachekit import Cache
from cachekit.provisional import origins
from cachekit_plugins.common import gpu_text
from cachekit_plugins.fingerprints import global_state, observation, places
from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.fingerprints.graph_facts import GraphSubject
from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.traces import captured_graph, guards, pickling, untraced_code
from cachekit_plugins.traces.description import Depth, Description, Line
from cachekit_plugins.traces.frame import Frame
from cachekit_plugins.traces.generated_globals import Installation, fresh_names, scope_of_a_tuple
from cachekit_plugins.traces.locating import Located
from cachekit_plugins.traces.objects import (
    address_mark,
    current_gpu,
    global_named,
    outward_shape,
    stable_name,
)
from cachekit_plugins.traces.recording import Question
from cachekit_plugins.traces.skips import UncacheableTrace

DIGEST_BYTES = 16
# `TraceValidator.lines` raises these when something that it describes is missing.
READ_ERRORS = (AttributeError, LookupError, ImportError, TypeError, ValueError)
_ONE_CARD = re.compile(r"\b(uuid|pci_\w+)=[^,)]*")


@dataclasses.dataclass
class Dependencies:
    """Where to look. It holds no value that is compared."""

    recipe: bytes
    made_kinds: list[str]
    made_modules: dict[int, str]  # Its keys are places in the list of the names that Dynamo made.
    imports: dict[str, str]
    names: list[str]
    variables: list[str]
    questions: list[Question]
    outline: captured_graph.Outline | None
    # These are the scopes of named tuples, and the references to optimizers, by the same places.
    made_others: tuple[tuple[int, Any], ...] = ()
    foreign_code: str = "{}"  # These are the conditions on what ran inside the compiler, as JSON.
    submodules: Sequence[str] = ()  # An `import a.b` binds only `a`.
    # Each is the number of an object that was used without a source, and the name of a depth.
    deepened: Sequence[tuple[int, str]] = ()
    located: bytes = b""  # This is a pickled `Located`.
    # Of the code that ran untraced: what torch called, all that ran, and the names in that.
    called: Sequence[str] = ()
    ran: Sequence[str] = ()
    run_names: Sequence[str] = ()
    is_for_any_gpu: bool = False


def digest_of(text: str) -> bytes:
    return hashlib.sha256(text.encode("utf-8", "backslashreplace")).digest()[:DIGEST_BYTES]


class TraceValidator:
    """Describes what a trace depends on, and compares that with the writer's digests."""

    def __init__(self, cache: Cache, frame: Frame, dependencies: Dependencies) -> None:
        self._cache, self._frame, self._dependencies = cache, frame, dependencies
        self.names = fresh_names(dependencies.made_kinds)
        self._classes: list[Any] = []  # The guards hold these, which are found by their names.
        self.recipe: guards.Recipe = pickling.loads(dependencies.recipe, self._resolve)
        self.description = Description(dependencies.names, dependencies.run_names)
        self.installation = Installation(frame.globals)
        self._unimported = dependencies.imports | {
            self.names[number]: module for number, module in dependencies.made_modules.items()
        }
        self.values = guards.Values(frame)
        self.stand_in = GraphSubject(None, ())
        self.graph_facts: dict[str, str] = {}
        self.guard_manager: Any = None
        self.located = Located([], [], [])
        self.source: Any = None  # This is the one that is being described.
        self.equal_lines = 0  # So many came before the first difference.
        self._scopes = dict(self.recipe.scopes)

    def lines(self) -> Iterator[Line]:
        """It adds to the frame's globals, so `installation` must be undone or kept afterwards."""
        # This comes before the stand-in graph, which would open a context on the writer's GPU.
        yield "the current GPU", "" if self._dependencies.is_for_any_gpu else self._gpu_index()
        yield from self.lines_by_source()
        with torch._C.DisableTorchFunction():
            yield from self._about_located()
            yield from self._about_graph()
        for name in list(self._unimported):
            self._import(name)
        yield from self._about_guards()
        yield from self._about_constants()

    def lines_by_source(self) -> Iterator[Line]:
        """The first lines, after which each object that a source leads to has its number."""
        frame = self._frame
        for name, kind in zip(self.names, self._dependencies.made_kinds, strict=True):
            if kind == "builtins":
                self.installation.add(
                    name, torch._dynamo.output_graph.get_builtins_dict(frame.globals)
                )
        for name, tuple_name in self._made("scope"):
            self.installation.add(name, scope_of_a_tuple(tuple_name))
        for name, module in self._made("members"):
            self.installation.add(name, vars(sys.modules[module]))
        for name, class_name in self._made("class"):
            self.installation.add(name, self._resolve("global", class_name.encode()))
        yield "the state of its thread", _thread_state()
        yield (
            "a global or builtin that it uses",
            self.description.code_text(frame.code, frame.globals),
        )
        for cell in frame.arguments["closure"] or ():
            yield from self.description.lines("a variable of its closure", cell, Depth.GUARDED)
        yield "the code that ran in the compiler", self._dependencies.foreign_code
        yield from self.description.builtins(frame.globals)
        for name in self._dependencies.variables:
            yield f"the variable {name}", repr(os.environ.get(name))
        with torch._C.DisableTorchFunction():
            for question in self._dependencies.questions:
                yield f"the answer of {question.module}.{question.name}", _answer(question)
            yield from self._about_sources()
            yield from self.description.lines(
                "a class in a guard", tuple(self._classes), Depth.NAMED
            )
            for mode in torch.overrides._get_current_function_mode_stack():
                yield from self.description.lines("a torch function mode", mode, Depth.GUARDED)

    def first_difference(self, expected: bytes) -> str | None:
        """What is not as the writer saw it, or None if the trace is right for this call."""
        label, lines = "the frame", self.lines()
        try:
            for label, text in lines:
                if not expected.startswith(digest_of(text), self.equal_lines * DIGEST_BYTES):
                    return label
                self.equal_lines += 1
        except (UncacheableTrace, Unaccounted) as refusal:
            return str(refusal)
        except READ_ERRORS:
            return f"what follows {label}"
        finally:
            lines.close()  # type: ignore[attr-defined]
        if self.equal_lines * DIGEST_BYTES != len(expected):
            return label
        conditions = json.loads(self._dependencies.foreign_code)
        return (
            observation.first_changed(conditions, self._frame.inventory()) if conditions else None
        )

    def mark_addresses(self) -> None:
        """Leave the marks that a trace would, since later frames take the tensors for fixed too."""
        for source in self._tensor_sources() if self._frame.uses_cuda_graphs() else ():
            if mark := address_mark(tensor := self.values.of(source), source):
                tensor._dynamo_static_input_type = mark

    def _gpu_index(self) -> str:
        outline = self._dependencies.outline
        has_a_gpu = outline and outline.has_a_gpu
        return str(torch.accelerator.current_device_index() if has_a_gpu else current_gpu())

    def _resolve(self, kind: str, which: Any) -> Any:
        if kind == "name":
            return self.names[which]
        self._classes.append(global_named(which.decode()))
        return self._classes[-1]

    def _tensor_sources(self) -> list[Any]:
        return [check.source for check in self.recipe.checks if check.method == "TENSOR_MATCH"]

    def _made(self, kind: str) -> list[tuple[str, Any]]:
        kinds, others = self._dependencies.made_kinds, self._dependencies.made_others
        return [(self.names[place], value) for place, value in others if kinds[place] == kind]

    def _import(self, name: str) -> None:
        if name in self._scopes:
            source = self._scopes.pop(name)
            for step in guards.bases_of(source):
                self._import(getattr(step, "global_name", ""))
            self.installation.add(name, self.values.of(source).__globals__)
        if name in self._unimported:
            add = self.installation.add if name in self.names else self.installation.add_alias
            module = self._unimported.pop(name)
            is_new = module not in sys.modules and not origins.is_library(module)
            edits = places.edits() if is_new else set()
            add(name, importlib.import_module(module))
            for submodule in self._dependencies.submodules:
                if submodule.startswith(f"{module}."):
                    importlib.import_module(submodule)
            if is_new and (patched := places.edits() - edits):
                raise Unaccounted(f"{min(patched)[0]}, which {module} patches,")

    def _about_sources(self) -> Iterator[Line]:
        values, state = self.values, self.recipe.state
        sizes = state["input_source_to_sizes_strides"]
        described: set[Any] = set()
        # These go in the order of the trace, so a module is imported only once its importer has
        # passed.
        for check in self.recipe.checks:
            if not check.source.name:  # The guard is on the state of the process.
                continue
            # Some versions give the guard on a missing attribute that attribute as its source.
            is_probe = (
                check.method.endswith("HASATTR") and not check.keywords and not check.arguments
            )
            if is_probe and hasattr(check.source, "member"):
                yield from self._describe(check.source.base, described)
                if not hasattr(values.of(check.source.base), check.source.member):
                    yield check.source.name, "missing"
                    continue
            yield from self._describe(check.source, described)
            value, label = values.of(check.source), check.source.name
            method = check.method.removeprefix(guards.LEFT_OUT)
            if method in guards.BY_VALUE or check.method == guards.LEFT_OUT + "ID_MATCH":
                yield from self.description.lines(label, value, Depth.WHOLE)
            elif method in guards.BY_PART:
                yield from self.description.lines(label, guards.BY_PART[method](value), Depth.WHOLE)
            elif method != check.method:  # There is no text of a guard to compare.
                yield label, outward_shape(value)
            elif check.method == "TENSOR_MATCH" and check.source in sizes:
                yield f"the shape of {label}", _fixed(value.shape, sizes[check.source]["size"])
        for source, is_whole in self.recipe.reads:
            yield from self._describe(source, described)
            if is_whole:
                yield from self.description.lines(source.name, values.of(source), Depth.WHOLE)
            elif type(value := values.of(source)) in guards.SIZED:
                yield source.name, outward_shape(value)
        for source in self.recipe.shapes:
            yield f"the shape of {source.name}", outward_shape(values.of(source))
        for source in (*self.recipe.held, *filter(None, self.recipe.inputs)):
            yield from self._describe(source, described)
        for source in self._tensor_sources() if self._frame.uses_cuda_graphs() else ():
            mark = address_mark(values.of(source), source)
            yield f"whether {source.name} has a fixed address", str(mark)

    def _describe(self, source: Any, described: set[Any]) -> Iterator[Line]:
        for step in guards.with_bases(source, described):
            self._import(getattr(step, "global_name", ""))
            self.source = step
            value = self.values.of(step)
            yield from self.description.lines(step.name, value, Depth.GUARDED)
            # This comes as late as it can, since it changes the optimizer even if the trace misses.
            for place, preparation in enumerate(self.recipe.optimizers):
                if preparation.source == step:
                    yield from self._prepare(place, value)

    def _prepare(self, place: int, optimizer: Any) -> Iterator[Line]:
        told = self.recipe.optimizers[place].repeat(optimizer)
        for name in [name for name, its_place in self._made("optimizer") if its_place == place]:
            self.installation.add(name, weakref.ref(optimizer))
        yield from self.description.lines("the state of its optimizer", tuple(told), Depth.NAMED)

    def _about_located(self) -> Iterator[Line]:
        description, self.source = self.description, None
        for number, depth in self._dependencies.deepened:
            obj = description.objects[number]
            yield from description.lines(stable_name(obj), obj, Depth[depth])
        yield from self._about_untraced_code()
        tables = {"name": self.names, "object": description.objects}
        self.located = pickling.loads(self._dependencies.located, lambda kind, n: tables[kind][n])
        for repeat in self.located.repeats:
            yield from description.lines(repeat.label, repeat.answer(self.values), Depth.NAMED)

    def _about_untraced_code(self) -> Iterator[Line]:
        called, ran = self._dependencies.called, set(self._dependencies.ran)
        for obj in list(self.description.objects) if called else ():
            if type(obj) is types.FunctionType and code_digest(obj.__code__) in called:
                label = f"what {obj.__qualname__} reads"
                yield label, untraced_code.digest_of(obj, ran, self._frame.inventory())

    def _about_constants(self) -> Iterator[Line]:
        """These come last, so that the program's functions run only for a trace that may hit."""
        answers = self._frame.answers
        for place, call in enumerate(self.located.constants):
            if place == len(answers):
                answers.append((call, call.answer()))
            if not call.is_the_same(answers[place][0]):  # Another variant has asked otherwise.
                raise LookupError
            yield from self.description.lines(call.label, answers[place][1], Depth.WHOLE)
        if self.located.constants:  # A call may have changed what was compared before it.
            yield (
                "what its constant functions leave",
                str(self.guard_manager.check(self._frame.locals)),
            )

    def filtered_guards(self) -> Any:
        """The guards of later calls. A filter drops some of those, and none for the first."""
        guard_filter = self._frame.arguments["hooks"].guard_filter_fn
        if guard_filter is None:
            return self.guard_manager
        return guards.rebuild(self.recipe, self._frame, guard_filter)[0]

    def _about_graph(self) -> Iterator[Line]:
        if self._dependencies.outline is None:
            # With no graph to bring in the global state, it is compared here.
            yield from _for_any_gpu(global_state.facts(before_autograd=True, with_einsum=False))
            return
        with self._frame.as_in_backend():
            self.stand_in, self.graph_facts, settings = captured_graph.conditions(
                self._cache,
                self._dependencies.outline,
                [source and self.values.of(source) for source in self.recipe.inputs],
                self.located.untraced_calls,
                self.located.subclasses,
            )
        yield from _for_any_gpu(self.graph_facts)
        yield from _for_any_gpu(settings)

    def _is_read_through_guards(self, obj: object) -> bool:
        """Dynamo names these by their ids, and yet takes nothing in them for a constant."""
        has_a_fixed_address = (
            getattr(obj, "_dynamo_static_input_type", None) == "guarded"
            if torch.is_tensor(obj)
            else False
        )
        is_known = self.description.number_of(obj) is not None
        return is_known and (has_a_fixed_address or issubclass(type(obj), torch.optim.Optimizer))

    def _may_read_the_thread_count(self) -> bool:
        """An operator on the CPU picks its backend by it, and with that its result's strides."""
        found = self._dependencies
        is_on_a_cpu = found.outline is not None and "cpu" in found.outline.devices
        return is_on_a_cpu or "get_num_threads" in (*found.names, *found.run_names)

    def _about_guards(self) -> Iterator[Line]:
        self.guard_manager, named = guards.rebuild(self.recipe, self._frame)
        with torch._C.DisableTorchFunction():
            for label, obj in named.values():
                if self._is_read_through_guards(obj):
                    yield label, f"{self.description.number_of(obj)} {outward_shape(obj)}"
                else:
                    yield from self.description.lines(label, obj, Depth.WHOLE)

        def number_of(address: int) -> object:
            return self.description.number_of(named[address][1])

        # The names that are made anew differ only in a token at their end.
        token = self.names[0].rpartition("_")[2] if self.names else "\0"
        lines = (guards.portable(line, number_of) for line in guards.text_of(self.guard_manager))
        for line in sorted(line.replace(token, "") for line in lines):
            if (state := guards.global_state_in(line)) is None:
                yield guards.label_of(line), line
            for name, value in (state or {}).items():
                if name != "num_threads" or self._may_read_the_thread_count():
                    yield f"torch's setting {name}", str(value)
        yield from self.description.relations()
        verdict = self.guard_manager.check_verbose(self._frame.locals)
        yield guards.label_of(" ".join(verdict.verbose_code_parts)), str(verdict.result)


def _for_any_gpu(facts: Mapping[str, str]) -> Iterator[Line]:
    for name, text in sorted(facts.items()):
        yield name, gpu_text.without_index(f"{name} {text}", current_gpu())


def _thread_state() -> str:
    """Dynamo's context managers put these back in the graph, as constants."""
    native = torch._C
    torch.autocast_increment_nesting()  # There is no other way to read the depth.
    return str(
        (
            native._is_fwd_grad_enabled(),
            native._functorch.get_inplace_requires_grad_allowed(),
            native._autograd._saved_tensors_hooks_get_disabled_error_message(),
            torch.autocast_decrement_nesting(),
            torch.is_autocast_cache_enabled(),
            sys.get_int_max_str_digits(),
        )
    )


def _fixed(shape: Sequence[int], traced: Sequence[int | None]) -> str:
    return str([None if was is None else size for size, was in zip(shape, traced, strict=True)])


def _answer(question: Question) -> str:
    function = getattr(sys.modules[question.module], question.name)
    try:
        answer = function(*question.arguments, **dict(question.keywords))
    except Exception as error:  # noqa: BLE001 - that is its answer
        return type(error).__name__
    if type(answer).__name__ in ("ModuleSpec", "Tensor") or " at 0x" in repr(answer):
        return type(answer).__name__
    return _ONE_CARD.sub("", repr(answer))
