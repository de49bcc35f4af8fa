"""Users' code that the compiler runs or reads, and that torch's keys know only by name."""

import sys
from collections.abc import Iterator
from typing import Any

from cachekit_plugins.fingerprints import custom_ops
from cachekit_plugins.fingerprints.code import fingerprint, is_library
from cachekit_plugins.switches import live_settings

_CONFIG_MODULES = ("torch._inductor.config", "torch._functorch.config")
_PLAIN = (bool, int, float, str)
_NAME_OR_CALLABLE = ("_solver", "_estimator", "estimate_op_runtime")
_RULE_TABLES = (
    ("torch._inductor.lowering", "lowerings"),
    ("torch._inductor.decomposition", "decompositions"),
)


def facts(nodes: list[Any], tensors: list[Any]) -> dict[str, str]:
    found = {f"op {name}": fingerprint(ops) for name, ops in custom_ops.used_by(nodes).items()}
    if kernels := triton_kernels(nodes):
        found["triton kernels"] = fingerprint(kernels)
    for subclass in {type(tensor) for tensor in tensors}:
        if not is_library(subclass.__module__):
            found[f"tensor subclass {subclass.__qualname__}"] = fingerprint(subclass)
    for name, value in (*_callable_settings(), *_registered_rules()):
        found[name] = fingerprint(value)
    return found


def triton_kernels(nodes: list[Any]) -> list[Any]:
    indexes = [node.kwargs["kernel_idx"] for node in nodes if "kernel_idx" in node.kwargs]
    wrap = sys.modules.get("torch._higher_order_ops.triton_kernel_wrap")
    return [wrap.kernel_side_table.get_kernel(index) for index in indexes] if wrap else []


def _callable_settings() -> Iterator[tuple[str, object]]:
    """Passes, solvers and the like. One with a `uuid` has told torch its identity itself."""
    for module_name in _CONFIG_MODULES:
        config = sys.modules[module_name]
        for name, setting in live_settings(config).items():
            # Most of the thousand settings can hold no code, and need not be read.
            if isinstance(setting.default, _PLAIN) and not name.endswith(_NAME_OR_CALLABLE):
                continue
            value = getattr(config, name)
            items = value if isinstance(value, list | tuple) else [value]
            if code := [item for item in items if callable(item) and not hasattr(item, "uuid")]:
                yield f"config {name}", code


def _registered_rules() -> Iterator[tuple[str, object]]:
    for module_name, table in _RULE_TABLES:
        for op, rule in list(getattr(sys.modules.get(module_name), table, {}).items()):
            if not is_library(getattr(getattr(rule, "func", rule), "__module__", None) or "torch"):
                yield f"{table} {getattr(op, '__name__', '')} {op}".split(" at 0x")[0], rule
