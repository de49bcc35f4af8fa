"""Notices when a trace depends on the order of a set, which follows from a process's hashes."""

import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

import torch

from cachekit import Patches

_REVEAL_THE_ORDER = ("unpack_var_sequence", "tp_iter_impl", "pop", "repr_impl", "tp_repr_impl")
# What these take from a set ends in a set or in a truth value. That set is watched in its turn.
_BLIND_INSTRUCTIONS = ("SET_UPDATE", "CONTAINS_OP", "COMPARE_OP")
_BLIND_FUNCTIONS = (
    "call_set",
    "call_frozenset",
    "_iter_operand_keys",
    "_operand_keys",
    "call_len",
    "call_sorted",
)
_POLYFILLS = "torch._dynamo.polyfills"
_BOOKKEEPERS = ("torch._dynamo.side_effects",)


def has_the_same_hash_everywhere(value: object) -> bool:
    if type(value) is tuple:
        return all(map(has_the_same_hash_everywhere, value))
    return type(value) in (bool, int, float)


def has_a_fixed_order(items: Collection[object]) -> bool:
    """Its order then follows from how it was written, and not from the process."""
    return len(items) < 2 or all(map(has_the_same_hash_everywhere, items))


def is_in_a_fixed_order(variable: Any) -> bool:
    if "Ordered" in type(variable).__name__ or "DictKey" in type(variable).__name__:
        return True
    items = [key.vt for key in vars(variable)["items"]]
    return len(items) < 2 or all(
        item.is_realized()
        and item.is_python_constant()
        and has_the_same_hash_everywhere(item.as_python_constant())
        for item in items
    )


def _is_blind_to_order(frame: FrameType | None) -> bool:
    translator = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tx
    if translator.f_globals.get("__name__") == f"{_POLYFILLS}.builtins":
        # torch 2.12 traces a polyfill for `iter`, and the caller of that decides.
        translator = translator.parent if translator.f_code.co_name == "iter_" else translator
    is_polyfill = translator.f_globals.get("__name__") == _POLYFILLS
    if is_polyfill and translator.f_code.co_name.startswith("set_"):
        return True
    while frame and frame.f_code.co_name not in ("step", *_BLIND_FUNCTIONS):
        frame = frame.f_back
    if (
        frame
        and frame.f_code.co_name == "call_sorted"
        and "key" in frame.f_locals.get("kwargs", ())
    ):
        return False  # Items with equal keys stay in their order.
    is_in_blind_function = frame is not None and frame.f_code.co_name != "step"
    return is_in_blind_function or translator.current_instruction.opname in _BLIND_INSTRUCTIONS


def patches(check: Callable[[Callable[[], bool]], None]) -> Patches:
    """`check` is given a function that tells whether the order of a set has just been revealed."""
    variables = torch._dynamo.variables
    home = getattr(variables, "sets", variables.dicts)
    base = getattr(home, "BaseSetVariable", home.SetVariable)
    found = Patches()

    def target(owner: type, name: str) -> str:
        return f"{home.__name__}:{owner.__name__}.{name}"

    def watch(variable: Any) -> None:
        check(lambda: not is_in_a_fixed_order(variable) and not _is_blind_to_order(sys._getframe()))

    def reveal(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        """Notices that the order of a set is revealed."""
        watch(self)
        return original(self, *args, **kwargs)

    @found.wrap(target(home.SetVariable, "call_method"))
    def of_a_set(original: Any, self: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        """Notices a set's `pop`."""
        if name == "pop":
            watch(self)
        return original(self, tx, name, *args, **kwargs)

    @found.wrap("torch._dynamo.variables:ConstantVariable.call_method")
    def of_a_constant(
        original: Any, self: Any, tx: Any, name: str, args: Any, *rest: Any, **kwargs: Any
    ) -> Any:
        """Notices a method such as `str.join`, which Dynamo runs on a real set."""
        result = original(self, tx, name, args, *rest, **kwargs)
        for argument in args if isinstance(self.value, str | bytes) else ():
            if argument.is_realized() and isinstance(argument.realize(), base):
                watch(argument.realize())
        return result

    def get_items(variable: Any) -> Any:
        if sys._getframe(1).f_globals["__name__"] not in (__name__, home.__name__, *_BOOKKEEPERS):
            watch(variable)
        return vars(variable)["items"]

    @found.set(target(base, "items"), requires=f"{base.__name__}.unpack_var_sequence")
    def items() -> property:
        """Notices Dynamo's shortcuts to a set's items, as in `list.extend`."""
        return property(get_items, lambda variable, value: vars(variable).update(items=value))

    for name in _REVEAL_THE_ORDER:
        if owner := next((cls for cls in (base, home.SetVariable) if hasattr(cls, name)), None):
            found.wrap(target(owner, name))(reveal)
    return found
