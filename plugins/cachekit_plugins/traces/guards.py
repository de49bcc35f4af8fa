"""Dynamo's guards without their values, and the same guards built again on live objects."""

import collections
import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.output_graph import OutputGraphCommon, OutputGraphGuardsState
from torch._guards import ChainedSource, Guard, GuardsSet, Source
from torch.fx.experimental.symbolic_shapes import _ShapeGuardsHelper

from cachekit_plugins.common import gpu_text
from cachekit_plugins.traces.frame import Frame
from cachekit_plugins.traces.objects import current_gpu
from cachekit_plugins.traces.optimizers import Preparation
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace

# Guards on a whole value, which the text of a guard may show only in part.
BY_VALUE = frozenset(
    ("CONSTANT_MATCH", "CONSTANT_SUBCLASS_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "DICT_VERSION")
)
# Guards whose text shows nothing, with the part of the value that each compares.
BY_PART: dict[str, Callable[[Any], object]] = {
    "TENSOR_SUBCLASS_METADATA_MATCH": lambda tensor: tensor.__tensor_flatten__()[1],
    "DTENSOR_SPEC_MATCH": lambda spec: spec,
    "OPAQUE_OBJ_GUARD_FN_MATCH": lambda obj: obj,
}
# All that these compare shows in their text, or is an object that they name by its id.
_BY_TEXT = frozenset(
    """AUTOGRAD_SAVED_TENSORS_HOOKS BUILTIN_MATCH CLASS_MATCH CLOSURE_MATCH COUNT_ITERATOR_MATCH
    COW_TENSOR_MATCH CURRENT_STREAM_MATCH DEFAULT_DEVICE DETERMINISTIC_ALGORITHMS DICT_CONTAINS
    DICT_KEYS_MATCH DICT_NOT_CONTAINS DISPATCH_KEY_SET_MATCH DUAL_LEVEL DUPLICATE_INPUT
    EMPTY_NN_MODULE_HOOKS_DICT FAKE_SCRIPT_TYPE_MATCH FAKE_TENSOR_MATCH FSDP_TRAINING_STATE
    FUNCTION_MATCH
    FUNCTORCH_STACK_MATCH FX_ANNOTATION GLOBAL_STATE GRAD_MODE HASATTR ID_MATCH
    LIST_REVERSEITERATOR_LEN MAPPING_KEYS_CHECK MODULE_MATCH NN_MODULE NONE_MATCH NOT_NONE_MATCH
    NOT_PRESENT_IN_GENERIC_DICT NO_TANGENT_MATCH ORDERED_DICT_KEYS_MATCH ORDERED_DICT_ORDER_MATCH
    RANGE_ITERATOR_MATCH SEQUENCE_LENGTH SET_CONTAINS SET_NOT_CONTAINS SHAPE_ENV TENSOR_MATCH
    TORCH_FUNCTION_STATE TUPLE_ITERATOR_LEN TYPE_MATCH WEAKREF_ALIVE""".split()  # noqa: SIM905
)
SIZED = (tuple, list, set, frozenset, collections.deque)
# This prefix marks a check that Dynamo asked for and then left out. It is only described.
LEFT_OUT = "left out: "
_IDENTITY = re.compile(
    r"(___check_(?:obj_id|type_id|fake_script_type)\(.*?, )(\d+)\)(?:, type=.*)?$", re.DOTALL
)
_ADDRESS_OR_VERSION = re.compile(r" at 0x[0-9a-f]+|(?<=___dict_version)(\(.*\)) == \d+$")
_NAMED_BY_ADDRESS = re.compile(r"^(_+(?:check_metadata|dtensor_spec|check_opaque_guard_fn))_\d+\S*")
_TWO_BOUNDS = re.compile(r"^(\S+) <= ((?:(?! and ).)+) <= (\S+)$")
_SET_BEYOND_NUMBERS = re.compile(r"(?<=\{)[^{}]*['\"A-Za-z][^{}]*(?=\})")
_REMARK = re.compile(r"\s*(  # | \(HINT: ).*|\s+$", re.DOTALL)


class Check(NamedTuple):
    """One of Dynamo's guards, without the value that it expects."""

    source: Any
    method: str  # This names a method of Dynamo's `GuardBuilder`.
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclasses.dataclass
class Recipe:
    """All that is needed to build a trace's guards again."""

    checks: list[Check]
    shape_guards: list[str]
    state: dict[str, Any]  # The fields of `OutputGraphGuardsState` that come from the trace.
    held: tuple[Any, ...] = ()  # These are the sources of the tensors that the graph holds.
    # These are the sources of its tensor inputs, if its key depends on more than their guards.
    inputs: tuple[Any, ...] = ()
    optimizers: tuple[Preparation, ...] = ()
    # These are the sources that the checks leave open, each with whether all of its value counts.
    reads: tuple[tuple[Any, bool], ...] = ()
    shapes: tuple[Any, ...] = ()  # These lead to tensors whose sizes count, and have no guards.
    # Each of these globals is to hold the globals of the function at its source.
    scopes: tuple[tuple[str, Any], ...] = ()


def _live_state(frame: Frame) -> dict[str, Any]:
    return {
        "local_scope": frame.locals,
        "global_scope": frame.globals,
        "torch_function_mode_stack": torch.overrides._get_current_function_mode_stack(),
        "current_device": torch.utils._device.CURRENT_DEVICE,
        "global_state_guard": torch._dynamo.convert_frame.initial_global_state,
        "skip_guards_check": True,  # It would raise; the caller runs the check.
    }


def recipe_of(frame: Frame, output: Any, left_out: Iterable[tuple[Any, str]]) -> Recipe:
    """Make the recipe of an `OutputGraph` whose guards have just been built."""
    names = {field.name for field in dataclasses.fields(OutputGraphGuardsState)}
    state = {
        name: getattr(output, name) for name in sorted(names - {*_live_state(frame), "_guards"})
    }
    state["input_source_to_sizes_strides"] = {
        source: {
            part: [dynamo_guards.convert_int_to_concrete_values(n) for n in layout[part]]
            for part in ("size", "stride")
        }
        for source, layout in output.input_source_to_sizes_strides.items()
    }
    state["guard_on_key_order"] = set(output.guard_on_key_order)
    state["_aotautograd_guards"] = list(output.aotautograd_guards)
    shapes = [guard for guard in output.guards if guard.create_fn_name() == "SHAPE_ENV"]
    shape_guards = [text for guard in shapes for text in guard.code_list or ()]
    checks = [_check_of(guard) for guard in output.guards]
    checks += [Check(source, LEFT_OUT + method, (), {}) for source, method in left_out]
    return Recipe(checks, shape_guards, state)


def _check_of(guard: Any) -> Check:
    create, method = guard.create_fn, guard.create_fn_name()
    is_stock = guard.inner_create_fn() is getattr(dynamo_guards.GuardBuilder, method, None)
    if not is_stock or method not in {*BY_VALUE, *BY_PART, *_BY_TEXT}:
        raise UncacheableTrace(
            SkipReason.UNPORTABLE_GUARD, f"{guard.name} has a guard of the kind {method}"
        )
    keywords = {
        name: value for name, value in getattr(create, "keywords", {}).items() if name != "value"
    }
    return Check(guard.originating_source, method, getattr(create, "args", ()), keywords)


class _Rebuilt(dynamo_guards.CheckFunctionManager):  # type: ignore[misc]
    """Dynamo's guard builder, which also notes each object that a guard names by its id."""

    named_by_id: dict[int, tuple[str, object]]

    def id_ref(self, obj: object, obj_str: str) -> int:
        self.named_by_id.setdefault(id(obj), (obj_str, obj))
        return int(super().id_ref(obj, obj_str))


def rebuild(
    recipe: Recipe, frame: Frame, guard_filter: Any = None
) -> tuple[Any, dict[int, tuple[str, object]]]:
    """A guard manager that holds for the live values, and the objects that it names by id."""
    guards = GuardsSet()
    for check in [check for check in recipe.checks if not check.method.startswith(LEFT_OUT)]:
        create = getattr(dynamo_guards.GuardBuilder, check.method)
        if check.arguments or check.keywords:
            create = functools.partial(create, *check.arguments, **check.keywords)
        guards.inner.add(Guard(check.source, create))
    state = OutputGraphGuardsState(_guards=guards, **recipe.state, **_live_state(frame))
    shapes = _ShapeGuardsHelper(list(recipe.shape_guards))
    earlier = frame.arguments.get("cache_entries", frame.arguments["cache_entry"])

    built = _Rebuilt.__new__(_Rebuilt)
    named = built.named_by_id = {}
    built.__init__(  # type: ignore[misc]
        frame.code,
        OutputGraphCommon(state),
        earlier,
        frame.arguments["hooks"].guard_fail_fn,
        guard_filter,
        shape_code_parts=dynamo_guards.ShapeCodeParts(shapes, shapes, None, True, []),
    )
    built.named_by_id = {}  # Finalizers keep `built`, which must not keep their objects alive.
    return built.guard_manager, named


def text_of(guard_manager: Any) -> list[str]:
    """One line for each check that runs."""
    lines, managers = [], [guard_manager.root]
    for manager in managers:
        lines += [line for leaf in manager.get_leaf_guards() for line in leaf.verbose_code_parts()]
        if isinstance(manager, dynamo_guards.DictGuardManager):
            pairs = manager.get_key_value_managers().values()
            managers += [child for pair in pairs for child in pair if child is not None]
        managers += manager.get_child_managers()
    for leaf in guard_manager.root.get_epilogue_lambda_guards():
        lines += leaf.verbose_code_parts()
    return lines


def as_checked(line: str) -> str:
    """What a line checks, without what Dynamo adds or shortens for people to read."""
    line = _NAMED_BY_ADDRESS.sub(r"\1", _REMARK.sub("", line))
    return _TWO_BOUNDS.sub(r"\1 <= \2 and \2 <= \3", line)


def global_state_in(line: str) -> dict[str, Any] | None:
    """One guard checks all of torch's switches, and its line shows them as JSON."""
    _, is_that, state = line.partition("___check_global_state() against ")
    return json.JSONDecoder().raw_decode(state)[0] if is_that else None


def label_of(line: str) -> str:
    """Name a guard without its value, which may be a secret, since this goes into a miss record."""
    return f"the guard {line.partition(' == ')[0][:200]}"


def portable(line: str, number_of: Callable[[int], object]) -> str:
    line = _IDENTITY.sub(lambda found: f"{found[1]}#{number_of(int(found[2]))})", line.rstrip())
    line = _NAMED_BY_ADDRESS.sub(r"\1", _ADDRESS_OR_VERSION.sub(lambda found: found[1] or "", line))
    line = gpu_text.without_index(line, gpu := current_gpu())
    if line.startswith("check_tensor("):
        line = line.replace(f", device={gpu}, ", ", device=n, ")
    # A set is printed in the order of its hashes. Its members have been compared as values.
    return _SET_BEYOND_NUMBERS.sub(lambda found: ", ".join(sorted(found[0].split(", "))), line)


def with_bases(source: Any, seen: set[Any]) -> Iterator[Any]:
    """Each source that `source` is read through, and last itself; but none that was `seen`."""
    if source not in seen:
        seen.add(source)
        for part in list(vars(source).values()):
            if isinstance(part, Source):
                yield from with_bases(part, seen)
        yield source


def bases_of(source: Any) -> list[Any]:
    return list(with_bases(source, set()))


class Values:
    """What sources stand for in one frame."""

    def __init__(self, frame: Frame) -> None:
        self._scope = {**dynamo_guards._get_closure_vars(), "L": frame.locals, "G": frame.globals}
        self.known: dict[Any, Any] = {}

    def of(self, source: Any) -> Any:
        if source not in self.known:
            # This does what `get_value` would, but compiles the expression only once.
            if type(source).get_value is ChainedSource.get_value:
                reader = _compiled(source._name_template.format("base"))
                self.known[source] = eval(reader, self._scope, {"base": self.of(source.base)})
            else:
                self.known[source] = source.get_value(self._scope, {}, {})
        return self.known[source]


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> Any:
    return compile(expression, "<source>", "eval")


def require_known_internals() -> None:
    inspect.signature(dynamo_guards.ShapeCodeParts).bind(*range(5))
    inspect.signature(_Rebuilt.__init__).bind(*range(5), shape_code_parts=None)
