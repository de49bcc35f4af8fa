"""Compares what the shape environment assumed with the guards that torch keeps in an entry."""

from collections.abc import Iterable, Sequence
from typing import Any

from cachekit import Patches

PATCHES = Patches()


def clauses(guards: str | None) -> set[str]:
    return set(guards.split(" and ")) if guards else set()


def symbols_in(values: Iterable[Any]) -> set[Any]:
    """Return the symbols as they were made. One that has since been replaced still counts."""
    import torch

    numbers = []
    for value in values:
        if not isinstance(value, torch.Tensor):
            numbers.append(value)
        elif value._has_symbolic_sizes_strides and value.layout is torch.strided:
            numbers += (*value.shape, *value.stride(), value.storage_offset())
    symbolic = (number for number in numbers if isinstance(number, torch.SymInt | torch.SymFloat))
    expressions = (getattr(number.node, "_expr", None) for number in symbolic)
    return {
        symbol for expression in expressions for symbol in getattr(expression, "free_symbols", ())
    }


def known_so_far(shape_env: Any, symints: Sequence[Any]) -> str:
    """What torch would keep as the guards of a graph, were it finished now."""
    guards = shape_env.get_pruned_guards(symints)
    return str(shape_env.produce_guards_expression(placeholders=symints, guards=guards) or "")


def first_lost(shape_env: Any, symbols: set[Any], sizes: set[Any], old_guards: int) -> str | None:
    """A guard that the graph may rest on, and that its entry cannot hold.

    An entry holds guards on `sizes`, the graph's integer inputs, and never one on a float.
    """
    for number, guard in enumerate(shape_env.guards):
        named = guard.expr.free_symbols
        has_float = any(not symbol.is_integer for symbol in named)
        is_about_the_graph = named <= symbols or (has_float and number >= old_guards)
        if is_about_the_graph and (has_float or not _is_on(shape_env, guard, sizes)):
            return str(guard.expr)
    return None


def _is_on(shape_env: Any, guard: Any, sizes: set[Any]) -> bool:
    return bool(shape_env.replace(guard.expr).free_symbols <= set(map(shape_env.replace, sizes)))


@PATCHES.wrap("torch.fx.experimental.symbolic_shapes:ShapeEnv.get_pruned_guards")
def _get_pruned_guards(original: Any, self: Any, symints: Any) -> Any:
    """Keeps the guards on a size that torch has found equal to another, which it would drop."""
    kept, sizes = set(map(id, original(self, symints))), symbols_in(symints)
    kept.update(id(guard) for guard in self.guards if guard.expr.free_symbols <= sizes)
    return [guard for guard in self.guards if id(guard) in kept and _is_on(self, guard, sizes)]
