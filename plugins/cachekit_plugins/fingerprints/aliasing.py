"""Which inputs share memory. AOTAutograd builds a graph around that, but leaves it out of keys."""

import contextlib
from collections.abc import Sequence
from typing import Any


def facts(inputs: Sequence[Any]) -> dict[str, str]:
    """Describe the inputs that share a storage. Most graphs have none."""
    import torch

    plain = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)
    by_storage: dict[int, list[int]] = {}
    for place, value in enumerate(inputs):
        if type(value) in plain and value.layout is torch.strided and not value.is_nested:
            with contextlib.suppress(NotImplementedError):  # Under `vmap` it has no storage.
                by_storage.setdefault(value.untyped_storage()._cdata, []).append(place)
    shared = [_layout(inputs, places) for places in by_storage.values() if len(places) > 1]
    return {"shared inputs": "; ".join(shared)} if shared else {}


def _layout(inputs: Sequence[Any], places: list[int]) -> str:
    """Runs of overlapping inputs, with their offsets. Where the others lie does not matter."""
    runs: list[list[int]] = []
    reached = 0
    for (start, end), place in sorted((_span(inputs[place]), place) for place in places):
        if not runs or start >= reached:
            runs.append([])
        runs[-1].append(place)
        reached = max(reached, end)
    overlapping = any(len(run) > 1 for run in runs)
    # If any inputs overlap, AOTAutograd rebuilds all of them as views of one base, at the offsets
    # that it traced.
    offsets = [str(inputs[place].storage_offset()) for place in places if overlapping]
    bases = [f" of {_base_of(inputs[place])}" for place in places if overlapping]
    return f"{places} {sorted(map(sorted, runs))} {offsets}{''.join(bases)}"


def _base_of(tensor: Any) -> object:
    """That base becomes an input of the graph. Without one, the whole storage does."""
    if (base := tensor._base) is None:
        return _hint(tensor.untyped_storage().nbytes())
    layout = (*base.shape, *base.stride(), base.storage_offset())
    return [*map(_hint, layout), base.dtype, base.requires_grad]


def _span(tensor: Any) -> tuple[int, int]:
    start = _hint(tensor.storage_offset())
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return start, start + 1 + sum((_hint(size) - 1) * _hint(stride) for size, stride in steps)


def _hint(number: Any) -> int:
    """Return a size's value without adding a guard. One that is not known yet counts as large."""
    hint = number if isinstance(number, int) else number.node.hint
    return 2**31 if hint is None else int(hint)
