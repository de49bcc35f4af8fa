"""What a compiled model depends on, beyond vLLM's own hash.

vLLM drops every guard, and compares only the text of the files that were traced. So it sees
neither a value that a constructor has set, nor a function that was replaced at run time. This reads
all that the traced code could have reached from the model, and refuses what it cannot read.
"""

import dis
import inspect
import os
import re
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from cachekit_plugins.common import gpu_text
from cachekit_plugins.fingerprints import (
    device_use,
    distributed,
    libraries,
    named_attributes,
    tripwires,
)
from cachekit_plugins.fingerprints.code import (
    MISSING,
    Origin,
    Walker,
    fingerprint,
    fingerprint_if_known,
    order_of,
)
from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.fingerprints.instances import Fields, is_kernel, without_order
from cachekit_plugins.fingerprints.live_objects import NATIVE_CALLABLES, closure_of, is_code
from cachekit_plugins.fingerprints.local_imports import LocalImport
from cachekit_plugins.fingerprints.named_attributes import Offer
from cachekit_plugins.fingerprints.references import nested_code
from cachekit_plugins.fingerprints.toolchain import file_digest
from cachekit_plugins.layers.vllm import untraced_reads
from cachekit_plugins.layers.vllm.tracing_notes import Compile

# Dynamo reads these of a module, a tensor, an enum or a class, although no traced code names them.
_ALWAYS_READ = (
    *("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"),
    *("forward", "training", "_name_", "_value_", "_member_map_", "__module__"),
    *("_is_param", "_is_buffer"),
)
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")  # What they have made is read.
_TAKE_EVERY_FIELD = frozenset(("__dict__", "vars", "asdict", "astuple", "fields", "dir"))
_COMPUTE_A_NAME = frozenset(("getattr", "hasattr", "attrgetter"))
_DEFAULTS = ("__defaults__", "__kwdefaults__")
_FETCH_A_FIELD = ("__getattr__", "__getattribute__")
# The keys of these tables count all hooks of the process.
_HOOKS_OF_TORCH = re.compile(r"_(forward|backward|(load_)?state_dict)(_pre|_post)?_hooks")
_STEP = 8  # So many characters of the digest are kept for each object, to name one that differs.


class Traced(NamedTuple):
    """What Dynamo went through. It consists of plain values."""

    codes: list[str]  # These are digests.
    names: list[str]  # These are all that the code mentions.
    modules: list[str]
    takes_every_field: bool
    module_reads: dict[str, list[str]]  # These are the attributes that it has asked of modules.
    lookups: list[list[str]]  # Each has a function of `importlib` that it ran, and the arguments.

    @staticmethod
    def of(noted: Compile) -> "Traced":
        codes, module_reads = noted.codes.values(), noted.module_reads
        digests, names, modules = set(), set(_ALWAYS_READ), set()
        takes_every_field = noted.has_shown_an_object
        harmless = {
            id(it) for code in filter(_stays_with_itself, codes) for it in nested_code(code)
        }
        for code in codes:
            digests.add(code_digest(code))
            mentioned = {name for it in nested_code(code) for name in named_attributes.names_in(it)}
            names |= mentioned
            module = inspect.getmodule(code)
            if module and not libraries.is_library(module.__name__):
                modules.add(module.__name__)
                takes_every_field |= id(code) not in harmless and bool(
                    mentioned & _TAKE_EVERY_FIELD
                )
            takes_every_field |= _matches_by_position(code)
        # No code shows what is done with a set whose name is computed.
        names |= {*noted.names, *map(order_of, noted.names - names)}
        asked = {name: sorted(module_reads[name]) for name in sorted(module_reads)}
        lookups = sorted(map(list, noted.lookups))
        return Traced(
            sorted(digests), sorted(names), sorted(modules), takes_every_field, asked, lookups
        )


def _matches_by_position(code: types.CodeType) -> bool:
    """A pattern such as `case Config(scale)` reads fields that the code does not name."""
    return any(it.opname == "MATCH_CLASS" and it.arg for it in dis.get_instructions(code))


def _stays_with_itself(code: types.CodeType) -> bool:
    """These fill in a new `ModelOutput`, or fetch the one field that their caller names."""
    package = getattr(inspect.getmodule(code), "__name__", "").partition(".")[0]
    fills_in = package == "transformers" and code.co_name in ("__post_init__", "__setattr__")
    return fills_in or (package in ("transformers", "vllm") and code.co_name in _FETCH_A_FIELD)


class ModelState(Walker):
    """The state of a model, as far as the traced code names it. It may raise `Unaccounted`."""

    def __init__(
        self, model: Any, traced: Traced, gpu: int | None = None, arguments: Any = ()
    ) -> None:
        """The index `gpu` is left out of its devices."""
        super().__init__()
        self._gpu = gpu
        self.way_to_the_gpu = ""  # This names something by which traced code may read the index.
        self._traced, self._codes = traced, set(traced.codes)
        self._computes_names = not _COMPUTE_A_NAME.isdisjoint(traced.names)
        self._labels: list[str] = []
        self._steps: list[str] = []
        self._owners: dict[int, str] = {}
        self._storages: dict[int, int] = {}
        self.reached: set[str] = set()  # These are the digests of the code whose state counts.
        self.mention(traced.names)
        for name in traced.modules:
            path = getattr(sys.modules.get(name), "__file__", None)
            self.walk([file_digest(path) if path else "not imported"])
            self._mark(f"the source of {name}")
        for function, *asked in traced.lookups:
            answer = untraced_reads.what_is_installed(function, asked)
            self.walk([_Field(f"the package {asked[0]}", answer)])
        self.walk([model])
        self._mark("the model")
        self.walk([_Field("a hook of all modules", untraced_reads.global_hooks())])
        self.walk([_Field("an argument of its first call", arguments)])

    def summary(self) -> str:
        return "".join(self._steps) + self.digest()

    def first_difference(self, summary: str) -> str | None:
        if summary == self.summary():
            return None
        theirs = (summary[start : start + _STEP] for start in range(0, len(summary), _STEP))
        steps = zip(self._labels, self._steps, theirs, strict=False)
        return next((label for label, ours, then in steps if ours != then), "the model")

    def parts_of(self, obj: Any) -> Iterator[Any]:
        for part in self._parts(obj):
            if not self.way_to_the_gpu and self._leads_to_the_gpu(obj, part):
                self.way_to_the_gpu = self._label(obj).rstrip(",")
            if type(part) is Fields:
                self._owners[id(part)] = self._label(obj)
            elif type(part) is str and self._computes_names:
                self.mention([part])
            yield part
        self._mark(self._label(obj))

    def _leads_to_the_gpu(self, holder: Any, part: Any) -> bool:
        """What code does with an attribute named `device` is checked where that code is read."""
        if type(part) is sys.modules["torch"].device:
            is_checked = type(holder) is _Field and holder.label.endswith(".device")
            return part.index is not None and (self._traced.takes_every_field or not is_checked)
        if type(part) is str:
            return type(holder) in _HOLD_VALUES and device_use.tells_traced_code(part)
        if type(part) is types.FunctionType and not libraries.is_library_function(part):
            return untraced_reads.is_run_untraced(part)
        return _is_named_in_a_library(part) and device_use.asks_when_traced(part)

    def attribute(self, module: Any, name: str) -> Any:
        """Dynamo has called a module's `__getattr__`, such as that of vLLM's variables."""
        return getattr(module, name, MISSING)

    def may_order_a_set(self, code: types.CodeType) -> bool:
        return super().may_order_a_set(code) and not _stays_with_itself(code)

    def not_loaded(self, local: LocalImport) -> Any:
        """Dynamo has imported what the traced branches do."""
        return "not imported"

    def _parts(self, obj: Any) -> Iterator[Any]:
        kind, torch = type(obj), sys.modules["torch"]
        if issubclass(kind, (type, types.FunctionType, *NATIVE_CALLABLES)):
            yield from untraced_reads.registered_for(obj)
            self.mention(
                untraced_reads.members_of_a_protocol(obj) if issubclass(kind, type) else ()
            )
        if kind is Fields:
            self._offer_each(obj)
        elif kind is _Field:
            self.origin = Origin(obj.label)
            yield (unordered := without_order(obj.value))
            yield from () if unordered is obj.value else [type(obj.value)]
        elif kind is set and all(issubclass(type(it), type) for it in obj):
            yield from without_order(obj)  # Its order follows their addresses.
        elif issubclass(kind, torch.Tensor):
            yield from self._tensor_parts(obj)
        elif kind is torch.device:
            yield gpu_text.without_index(str(obj), self._gpu)
        elif kind is types.FunctionType and not libraries.is_library_function(obj):
            yield from self._foreign_function_parts(obj)
        elif kind is types.FunctionType and self._has_traced_a_read_of_state(obj):
            yield from self.function_parts(obj)
        elif is_kernel(obj):
            # Dynamo does not trace it. The key has the source of vLLM's own.
            is_vllms = str(getattr(obj, "__module__", "")).startswith("vllm.")
            yield fingerprint_if_known(obj) if is_vllms else fingerprint(obj, "a Triton kernel")
        elif issubclass(kind, types.ModuleType):
            yield obj.__name__
            yield from () if libraries.is_library(obj.__name__) else [Fields(vars(obj))]
            for name in self._traced.module_reads.get(obj.__name__, ()):
                yield _Field(f"{obj.__name__}.{name}", self.attribute(obj, name))
        elif obj is os.environ:
            self._offer_variables()
        elif _is_named_in_a_library(obj):
            # Dynamo traces it or puts it into the graph, and the key has what patches it.
            yield f"{getattr(obj, '__module__', '')}.{obj.__qualname__}"
        elif distributed.is_group_or_mesh(obj):
            yield distributed.fingerprint_of_group_or_mesh(obj)
        elif issubclass(kind, torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
            yield str(obj)  # Its rules count if they have run.
        else:
            if not libraries.is_library(str(kind.__module__)) and not issubclass(kind, type):
                self.origin = Origin(f"{kind.__module__}.{kind.__qualname__}")
            yield from super().parts_of(obj)
            yield from untraced_reads.settings_of_a_context(obj)
            self.mention(untraced_reads.behind_properties(obj, self.names))
            yield f"it overrides {sorted(untraced_reads.overrides(obj))}"

    def _tensor_parts(self, tensor: Any) -> Iterator[Any]:
        """Its values do not count, since it is an input of the graph."""
        marks, fields = untraced_reads.split_fields(tensor)
        yield from (type(tensor), gpu_text.without_index(str(tensor.device), self._gpu))
        yield from (untraced_reads.layout_of(tensor, self._storages), *marks)
        yield from untraced_reads.linked_to(tensor)
        if untraced_reads.dispatches(tensor):
            self.mention(fields)
            yield self._in_full(type(tensor))
        yield Fields(fields)

    def _foreign_function_parts(self, function: types.FunctionType) -> Iterator[Any]:
        code = tripwires.real_code(function)
        if untraced_reads.is_run_untraced(function):
            yield self._in_full(function)
        if code_digest(code) not in self._codes:
            defaults = {name: getattr(function, name) for name in _DEFAULTS}
            yield from (
                code,
                Fields(vars(function) | defaults | {"__closure__": closure_of(function)}),
            )
            return
        self.reached.update(map(code_digest, nested_code(code)))
        yield from super().parts_of(function)

    def _in_full(self, untraced: Any) -> str:
        """Nothing tells which branches untraced code has taken, so all that it can reach counts."""
        walker = Walker()
        walker.walk([untraced])
        self.mention(walker.names)
        return walker.digest()

    def _offer_variables(self) -> None:
        """Only the variables that traced code names count, unless it goes through them all."""
        takes_all = code_digest(type(os.environ).__iter__.__code__) in self._codes
        for name, value in sorted(os.environ.items()):
            ways = () if takes_all or not name.isidentifier() else [name]
            offer = Offer.of(name, _Field(f"the variable {name}", value), ways)
            self.offer(self.number_of(os.environ), offer)

    def _has_traced_a_read_of_state(self, function: types.FunctionType) -> bool:
        """Such a function of a library may read a variable or a global, like any other."""
        code = tripwires.real_code(function)
        name = f"{libraries.module_of(function)}.{code.co_name}"
        return code_digest(code) in self._codes and not libraries.is_self_contained(name)

    def _offer_each(self, fields: Fields) -> None:
        number = self.number_of(fields)
        for name, value in fields.items():
            is_special = is_code(value) and name.startswith("__") and name not in _CONSTRUCTORS
            if _HOOKS_OF_TORCH.fullmatch(name) and isinstance(value, dict):
                value = list(value.values())
            always = is_special or self._traced.takes_every_field
            field = _Field(f"{self._owners.get(id(fields))}.{name}", value)
            self.offer(number, Offer.of(name, field, () if always else [name]))
            self.offer_order(fields, name)

    def _label(self, obj: Any) -> str:
        if type(obj) is _Field:
            return obj.label
        if type(obj) is types.FunctionType:
            return f"{obj.__qualname__}, or a global of {libraries.module_of(obj)},"
        named = obj if issubclass(type(obj), type) else type(obj)
        if libraries.is_library(str(named.__module__)) and self.origin.module:
            return str(self.origin).rstrip(",")
        return f"{named.__module__}.{named.__qualname__}"

    def _mark(self, label: str) -> None:
        self._labels.append(label)
        self._steps.append(self.digest()[:_STEP])


class _Field(NamedTuple):
    """One attribute, with the name by which users would know it."""

    label: str
    value: Any


_HOLD_VALUES = (_Field, list, tuple, dict, set, frozenset)


def _is_named_in_a_library(obj: Any) -> bool:
    kind = type(obj)
    if issubclass(kind, type):
        return libraries.is_library_class(obj)
    if issubclass(kind, NATIVE_CALLABLES):
        owner = getattr(obj, "__self__", None)
        return owner is None or bool(getattr(obj, "__module__", None))
    return kind is types.FunctionType and not obj.__closure__
