"""Programs made of the `OpInfo` and `ModuleInfo` samples that ship with torch."""

import itertools
import random
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import cachekit
from scripts.differential import states
from scripts.differential.states import State

_MODULE_SHARE = 6  # One program in so many is a module.
_UNDEFINED_RESULTS = ("empty", "resize", "jiterator", "ldl_factor", "max_unpool", "as_strided")
_SAMPLES_LOOKED_AT, _LONGEST_RESULT = 12, 256
Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


def choose(count: int, seed: int) -> list[Any]:
    ops = [
        op
        for op in op_db
        if torch.float32 in op.supported_dtypes("cpu")
        and not any(word in op.full_name for word in _UNDEFINED_RESULTS)
    ]
    modules = [
        module for module in module_db if not module.is_lazy and torch.float32 in module.dtypes
    ]
    chance = random.Random(seed)
    chosen = chance.sample(modules, min(count // _MODULE_SHARE, len(modules)))
    chosen += chance.sample(ops, min(count - len(chosen), len(ops)))
    return chance.sample(chosen, len(chosen))


def outcome(number: int, count: int, seed: int, *, changed: bool) -> dict[str, Any]:
    """Run one of the chosen programs, under the writer's state or under the reader's."""
    what, before, after = states.pair(number, seed)
    state, info = after if changed else before, choose(count, seed)[number]
    cachekit.enable(traces=state.traces)
    try:
        found: object = run(info, state)
    except Exception as error:  # noqa: BLE001 - stock torch must then raise it too
        found = f"raises {type(error).__name__}"
    return {"name": f"{getattr(info, 'full_name', info.name)} ({what})", "outcome": found}


def _calls(info: Any, grad: bool) -> list[Call]:
    if info not in module_db:
        samples = info.sample_inputs("cpu", torch.float32, grad and info.supports_autograd)
        calls = [
            (info.op, (sample.input, *sample.args), sample.kwargs)
            for sample in itertools.islice(samples, _SAMPLES_LOOKED_AT)
        ]
    else:
        calls = []
        for sample in info.module_inputs_func(info, "cpu", torch.float32, grad, training=grad):
            made, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*made.args, **made.kwargs).train(grad)
            calls.append((module, given.args, given.kwargs))

    def is_trivial(call: Call) -> bool:
        return not any(leaf.numel() > 1 for leaf in tree_leaves(call[1]) if torch.is_tensor(leaf))

    return sorted(calls, key=is_trivial)


def _sharded_operands(rank: int) -> tuple[Any, Any]:
    """Their product takes this rank's slice of the second."""
    from torch.distributed.tensor import DTensor, Replicate, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
    mesh = dist.init_device_mesh("cpu", (2,))
    rows = DTensor.from_local(torch.ones(2), mesh, [Shard(0)], run_check=False)
    return rows, DTensor.from_local(torch.arange(4.0), mesh, [Replicate()], run_check=False)


def run(info: Any, state: State) -> list[Any]:
    """The results and gradients of each call, as plain data."""
    torch.manual_seed(0)
    calls = _calls(info, state.grad)
    sharded = () if state.rank is None else _sharded_operands(state.rank)
    constant = state.constant

    def program(function: Any, args: Any, kwargs: Any, gain: float, count: int, *pair: Any) -> Any:
        def finish(result: Any) -> Any:
            if not result.is_floating_point() or result.layout is not torch.strided:
                return result
            return (result * gain).clamp(max=gain * 4) + count + torch.tensor(constant)

        results = tree_map_only(torch.Tensor, finish, function(*args, **kwargs))
        return results, (pair[0] * pair[1]).to_local() if pair else None

    compiled, seen = torch.compile(program, dynamic=state.dynamic), []
    for number, gain in itertools.product(state.calls, state.gains):
        function, *given = calls[number % len(calls)]
        args, kwargs = tree_map_only(float, lambda tensor: tensor * state.stretch, given)
        with torch.set_grad_enabled(state.grad), torch.autocast("cpu", enabled=state.autocast):
            results = tree_leaves(compiled(function, args, kwargs, gain, state.count, *sharded))
        seen += results
        ends = [result.real.sum() for result in results if getattr(result, "requires_grad", False)]
        for keep in [True] * state.keeps_graph + [False] if ends else ():
            torch.autograd.backward(ends, retain_graph=keep)
        held = [*tree_leaves(args), *getattr(function, "parameters", list)()]
        seen += [value.grad for value in held if torch.is_tensor(value) and value.is_leaf]
    return list(map(_plain, seen))


def _plain(value: Any) -> Any:
    if not torch.is_tensor(value):
        return repr(value)
    dense = value.detach().to_dense().resolve_conj()
    numbers = (torch.view_as_real(dense) if dense.is_complex() else dense).double().flatten()
    return [f"{value.dtype} {list(value.shape)}", numbers[:_LONGEST_RESULT].tolist()]
