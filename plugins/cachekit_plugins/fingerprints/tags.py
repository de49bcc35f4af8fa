"""Values that a program has hung on torch's operators, which a pass finds as a node's target."""

import sys
import types
from collections.abc import Iterator, Set
from typing import Any

from cachekit_plugins.fingerprints import custom_ops


def named_in(names: Set[str]) -> list[tuple[str, str, Any]]:
    """The operator, the attribute and the value of each tag with one of these names."""
    torch = sys.modules["torch"]
    untagged = (torch.ops.prims.sin, torch.ops.prims.cos)
    usual = {
        name
        for one, other in (untagged, [packet.default for packet in untagged])
        for name in (*(vars(one).keys() & vars(other).keys()), *dir(type(one)))
    }
    wanted = {name for name in names - usual if not name.startswith("__")}
    found = [
        (label, name, vars(target)[name])
        for label, target in _targets(torch)
        for name in wanted.intersection(vars(target))
        if name not in vars(target).get("_dir", ())  # A packet keeps its overloads there.
    ]
    return sorted(found, key=lambda tag: tag[:2])


def _targets(torch: Any) -> Iterator[tuple[str, Any]]:
    for module in (torch, torch.nn.functional):
        for name, value in list(vars(module).items()):
            if type(value) is types.FunctionType:
                yield f"{module.__name__}.{name}", value
    for namespace in list(torch.ops):
        for packet in filter(
            custom_ops.is_operator, list(vars(getattr(torch.ops, namespace)).values())
        ):
            yield str(packet), packet
            for name in list(packet._dir):
                yield f"{packet}.{name}", getattr(packet, name)
