"""Which GPUs this machine has. Their number and order do not count while they are all alike."""

import sys
from typing import Any


def _properties() -> list[Any]:
    torch = sys.modules.get("torch")
    if torch is None:
        return []
    # A compile worker is a fork that must not touch CUDA; its parent has left these for it.
    interfaces = sys.modules.get("torch._dynamo.device_interface")
    for device_type in ("cuda", "xpu"):
        if cached := getattr(interfaces, "caching_worker_device_properties", {}).get(device_type):
            return list(cached)
        backend = getattr(torch, device_type)
        if backend.is_available():
            return [backend.get_device_properties(i) for i in range(backend.device_count())]
    return []


def _describe(properties: Any) -> str:
    # The number of processors tells the slices of a MIG-partitioned card apart.
    fields = ("name", "gcnArchName", "major", "minor", "multi_processor_count")
    return " ".join(str(getattr(properties, name)) for name in fields if hasattr(properties, name))


def _models() -> list[str]:
    models = [_describe(properties) for properties in _properties()]
    return models[:1] if len(set(models)) == 1 else models


def model_facts() -> dict[str, str]:
    return {"gpu": ", ".join(_models()) or "none"}


def tuning_facts() -> dict[str, str]:
    """For a result that was measured on the current device."""
    models = _models()
    if len(models) > 1:
        return {"gpu": models[sys.modules["torch"].accelerator.current_device_index()]}
    return model_facts()
