"""Keeps what holds in one process only out of a pickled mesh, and so out of keys and entries."""

from typing import Any

from cachekit import Layer

LAYER = Layer("meshes", needs=("graph_keys",))


@LAYER.wrap(
    "torch.distributed.device_mesh:DeviceMesh.__getstate__",
    when=lambda _, module: "__getstate__" in vars(module.DeviceMesh),
)
def _state_of_a_mesh(original: Any, self: Any) -> dict[str, Any]:
    """Leaves out a memoised hash of strings. It is computed again when it is missing."""
    return {name: value for name, value in original(self).items() if name != "_hash"}


@LAYER.patches.set("torch.distributed.tensor._dtensor_spec:DTensorSpec.__getstate__")
def _state_of_a_spec() -> Any:
    """Leaves out a memoised hash of strings."""
    return lambda spec: vars(spec) | {"_hash": None}
