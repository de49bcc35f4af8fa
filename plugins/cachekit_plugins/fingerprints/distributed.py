"""Where this process stands in a distributed job, and the facts of graphs that depend on that."""

import sys
from collections.abc import Sequence
from typing import Any

from cachekit import digest

COLLECTIVES = ("c10d", "_c10d", "_dtensor", "fsdp", "symm_mem", "device_mesh")
PLACEMENT = "rank"  # This fact ties a key to one rank.


def is_initialized() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def group_sizes() -> dict[str, int]:
    return {name: len(ranks) for name, (_, ranks) in _groups().items()}


def placement() -> str:
    """The rank, the world size and every group that this process belongs to."""
    if not is_initialized():
        return "none"
    default = sys.modules["torch.distributed"].group.WORLD
    # These are the unpatched methods, since making a key is no read by the compiler.
    rank, size = (_unobserved(default, name) for name in ("rank", "size"))
    return f"{rank} of {size}, in the groups {digest(str(sorted(_groups().items())))[:16]}"


def facts(nodes: Sequence[Any], values: Sequence[Any]) -> dict[str, str]:
    """Return the facts of a graph with a collective, a mesh or a DTensor, and else none."""
    found = {}
    words = [word for node in nodes if _is_collective(node.target) for word in _strings(node)]
    if any(_is_collective(node.target) for node in nodes):
        named = {name: group for name, group in _groups().items() if name in words}
        found["process groups"] = digest(str(sorted(named.items())))[:16]
    # DTensor memoises what it derives from a mesh coordinate, so its reads cannot be observed.
    if placed := [
        value for value in (*values, *(node.target for node in nodes)) if _is_placed(value)
    ]:
        found[PLACEMENT] = placement()
        found["meshes"] = digest(*map(_layout, placed))[:16]
    return found


def is_group_or_mesh(value: Any) -> bool:
    names = ("ProcessGroup", "DeviceMesh")
    return any(cls.__name__ in names for cls in type(_real(value)).__mro__) and _is_placed(value)


def is_dtensor_spec(value: Any) -> bool:
    return type(value).__name__ == "DTensorSpec" and _is_placed(value)


def is_placement(value: Any) -> bool:
    """Whether it is one of torch's own, such as `Shard(0)`."""
    return type(value).__module__ == "torch.distributed.tensor.placement_types"


def fingerprint_of_group_or_mesh(group_or_mesh: Any) -> str:
    """All that this process could read from it."""
    name, dimensions = (
        getattr(group_or_mesh, field, "") for field in ("group_name", "mesh_dim_names")
    )
    return f"{placement()} {name} {dimensions} {_layout(group_or_mesh)}"


def _unobserved(group: Any, name: str) -> Any:
    method = getattr(type(group), name)
    return getattr(method, "cachekit_original", method)(group)


def _groups() -> dict[str, tuple[str, list[int]]]:
    if not is_initialized():
        return {}
    world = sys.modules["torch.distributed.distributed_c10d"]._world
    return {
        str(name): (world.pg_backend_config.get(group, ""), list(world.pg_group_ranks[group]))
        for group, name in list(world.pg_names.items())
    }


def _is_collective(target: Any) -> bool:
    ops = sys.modules["torch._ops"]
    is_operator = isinstance(target, ops.OpOverload | ops.OpOverloadPacket)
    return is_operator and str(target).startswith(COLLECTIVES)


def _strings(node: Any) -> list[str]:
    return [
        argument for argument in (*node.args, *node.kwargs.values()) if isinstance(argument, str)
    ]


def _real(value: Any) -> Any:
    return value.real_obj if type(value).__name__ == "FakeScriptObject" else value


def _is_placed(value: Any) -> bool:
    value = _real(value)
    owners = (value,) if type(value).__name__ == "function" else type(value).__mro__
    return any(str(owner.__module__).startswith("torch.distributed.") for owner in owners)


def _layout(value: Any) -> str:
    value = _real(value)
    mesh = getattr(value, "device_mesh", value)
    if not hasattr(mesh, "get_coordinate"):
        return ""
    local = getattr(value, "_local_tensor", None)
    shape = "" if local is None else f"{local.shape} {local.stride()}"
    return f"{mesh.shape} {mesh.get_coordinate()} {getattr(mesh, '_dim_group_names', '')} {shape}"
