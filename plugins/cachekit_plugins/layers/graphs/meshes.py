"""Keeps what holds in one process only out of a pickled mesh, and so out of keys and entries."""

from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams


def _without_hash(state: dict[str, Any]) -> dict[str, Any]:
    """It is the memoised hash of some strings, and is computed again when it is missing."""
    return {name: value for name, value in state.items() if name != "_hash"}


def _attach_mesh(cache: Cache, device_mesh: ModuleType, seams: Seams) -> None:
    mesh = device_mesh.DeviceMesh
    if "__getstate__" in vars(mesh):
        seams.wrap(mesh, "__getstate__", lambda original, self: _without_hash(original(self)))


def _attach_spec(cache: Cache, dtensor_spec: ModuleType, seams: Seams) -> None:
    seams.set(dtensor_spec.DTensorSpec, "__getstate__", lambda spec: vars(spec) | {"_hash": None})


LAYER = Layer(
    "meshes",
    {
        "torch.distributed.device_mesh": _attach_mesh,
        "torch.distributed.tensor._dtensor_spec": _attach_spec,
    },
    needs=("graph_keys",),
)
