"""Users' code that a graph names, and that torch's keys know only by that name."""

import sys
from collections.abc import Mapping
from typing import Any

from cachekit import digest
from cachekit_plugins.fingerprints import custom_ops, instances, libraries, untraced_calls
from cachekit_plugins.fingerprints.code import fingerprint, fingerprint_if_known
from cachekit_plugins.fingerprints.unaccounted import Unaccounted

SUBCLASS, METADATA = "tensor subclass ", ", its metadata"
# A trace's stand-in graph has the real graph's tensor subclasses under this name, in its `meta`.
GIVEN_SUBCLASSES = "cachekit_subclasses"


def roots(nodes: list[Any], tensors: list[Any]) -> dict[str, Any]:
    """The code that AOTAutograd may run for this graph, other than its operators' rules."""
    classes: dict[str, list[Any]] = {}
    meta = getattr(nodes[0].graph.owning_module, "meta", {}) if nodes else {}
    for cls in meta.get(GIVEN_SUBCLASSES) or subclasses(tensors):
        classes.setdefault(SUBCLASS + cls.__qualname__, []).append([cls, _dispatch_rules(cls)])
    return classes | untraced_calls.roots(nodes)


def subclasses(values: list[Any]) -> list[type]:
    tensors = [value for value in values if isinstance(value, sys.modules["torch"].Tensor)]
    return list(dict.fromkeys(map(type, _of_subclasses(tensors))))


def facts(nodes: list[Any], tensors: list[Any], *, before_autograd: bool) -> dict[str, str]:
    """What is read without being run, or has left its result in the graph."""
    if any(map(_has_an_effect_on_an_object, nodes)):
        raise Unaccounted("an operator with effects is given an object, which no key describes")
    named: dict[str, Any] = {}
    if kernels := triton_kernels(nodes):
        named["triton kernels"] = list(map(instances.launched_kernel, kernels))
    for tensor in _of_subclasses(tensors) if before_autograd else ():
        # torch pickles the metadata, which gives only the name of a function or class in it.
        if hasattr(cls := type(tensor), "__tensor_flatten__"):
            name = f"{SUBCLASS}{cls.__qualname__}{METADATA}"
            named.setdefault(name, []).append(tensor.__tensor_flatten__()[1])
    found = {name: fingerprint(value, name) for name, value in named.items()}
    for name, ops in () if before_autograd else custom_ops.used_by(nodes).items():
        found[f"op {name}"] = _results(ops, nodes)
    return found


def of_decompositions(used: Mapping[Any, Any] | None) -> dict[str, Any]:
    """Where the table that AOTAutograd was given departs from Inductor's."""
    module = sys.modules.get("torch._inductor.decomposition")
    if module is None or used is module.decompositions:
        return {}
    usual, used = {**module.decompositions, **module.extra_random_decomps}, used or {}
    differing = {str(op): used.get(op) for op in {*used, *usual} if _departs(op, used, usual)}
    # Of torch's own rules the name is enough, and a table may differ in hundreds of them.
    rules = [
        (op, rule if libraries.has_user_code(rule) else getattr(rule, "__qualname__", None))
        for op, rule in sorted(differing.items())
    ]
    return {"decompositions given": rules} if rules else {}


def _departs(op: Any, used: Mapping[Any, Any], usual: Mapping[Any, Any]) -> bool:
    # torch memoises its table, which then lacks the custom operators that were defined later.
    is_missed_out = op not in used and custom_ops.is_custom_operator(op)
    return used.get(op) is not usual.get(op) and not is_missed_out


def triton_kernels(nodes: list[Any]) -> list[Any]:
    indexes = [node.kwargs["kernel_idx"] for node in nodes if "kernel_idx" in node.kwargs]
    wrap = sys.modules.get("torch._higher_order_ops.triton_kernel_wrap")
    return [wrap.kernel_side_table.get_kernel(index) for index in indexes] if wrap else []


def with_inner_values(values: list[Any]) -> list[Any]:
    """Adds what each wrapper subclass holds, at any depth."""
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass

    values = [*values]
    for value in values:
        if is_traceable_wrapper_subclass(value):
            values += [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    return values


def _results(ops: list[Any], nodes: list[Any]) -> str:
    import torch

    descriptions = [custom_ops.rules_of(op) for op in ops]
    results = [node.meta.get("val") for node in nodes if custom_ops.used_by([node])]
    layouts = [
        f"{tensor.dtype} {tensor.device} {tensor.shape} "
        f"{tensor.layout is torch.strided and tensor.stride()}"
        for tensor in torch.utils._pytree.tree_leaves(results)
        if isinstance(tensor, torch.Tensor)
    ]
    return digest(fingerprint_if_known([rules.fake for rules in descriptions]), *layouts)


def _of_subclasses(tensors: list[Any]) -> list[Any]:
    return [tensor for tensor in tensors if not libraries.is_library(type(tensor).__module__)]


def _dispatch_rules(cls: type) -> list[Any]:
    """Those that `torch.library.register_torch_dispatch` has filed under the class."""
    registry = sys.modules["torch._library.simple_registry"].singleton._data
    rules = ((name, entry.torch_dispatch_rules.find(cls)) for name, entry in list(registry.items()))
    return sorted((name, rule) for name, rule in rules if rule is not None)


def _has_an_effect_on_an_object(node: Any) -> bool:
    import torch

    if node.op != "call_function" or str(node.target) != "with_effects":
        return False
    values = [it.meta.get("val") for it in node.all_input_nodes]
    plain = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
    return not all(isinstance(value, plain) for value in values)
