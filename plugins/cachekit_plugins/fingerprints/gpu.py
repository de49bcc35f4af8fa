"""Which GPUs this machine has. Their number and order do not count while they are all alike."""

import sys
from collections.abc import Sequence, Set
from typing import Any

from cachekit_plugins.fingerprints.toolchain import set_variables
from cachekit_plugins.fingerprints.unaccounted import Unaccounted

CURRENT_DEVICE = "current GPU"


# Graphs on other accelerators are not shared, since nothing here can tell their models or libraries
# apart.
_KNOWN_DEVICES = frozenset(("cpu", "meta", "cuda", "xpu"))
_MODEL_FIELDS = (
    # The number of processors tells the slices of a MIG-partitioned card apart.
    *("name", "gcnArchName", "major", "minor", "multi_processor_count"),
    *("architecture", "gpu_eu_count", "driver_version"),  # These are an XPU's.
)
_ROCM_VARIABLES = (
    *("PYTORCH_MIOPEN_SUGGEST_NHWC", "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM"),
    *("TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL", "TORCH_ROCM_FA_PREFER_CK"),
)


def require_known(device_types: Set[str]) -> None:
    if unknown := device_types - _KNOWN_DEVICES:
        raise Unaccounted(f"it runs on {min(unknown)}, an accelerator that cachekit does not know")


def library_facts() -> dict[str, str]:
    """What decides, beside the card, which operator an attention or a convolution becomes."""
    return {"cudnn": _cudnn_version(), **set_variables(_ROCM_VARIABLES)}


def _cudnn_version() -> str:
    """This is the library that is loaded, which need not be the one that torch was built with."""
    cudnn = getattr(sys.modules["torch"]._C, "_cudnn", None)
    return str(cudnn and cudnn.getVersionInt())


def link_facts() -> dict[str, str]:
    """How the current GPU is connected to the others of this machine."""
    torch = sys.modules["torch"]
    current, others = torch.cuda.current_device(), range(torch.cuda.device_count())
    peers = sum(torch.cuda.can_device_access_peer(current, it) for it in others if it != current)
    symmetric = torch._C._distributed_c10d._SymmetricMemory
    has_switch = symmetric.has_multicast_support(torch._C._autograd.DeviceType.CUDA, current)
    return {"links": f"{peers} peers of {len(others) - 1}, multicast {has_switch}"}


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
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        require_known({accelerator.type})
    return []


def model_of(properties: Any) -> str:
    fields = (name for name in _MODEL_FIELDS if hasattr(properties, name))
    return " ".join(str(getattr(properties, name)) for name in fields)


def _models() -> list[str]:
    models = [model_of(properties) for properties in _properties()]
    return models[:1] if len(set(models)) == 1 else models


def are_alike() -> bool:
    return len(_models()) == 1


def model_facts() -> dict[str, str]:
    return {"gpu": ", ".join(_models()) or "none"}


def current_device_facts(inputs: Sequence[Any], nodes: Sequence[Any]) -> dict[str, str]:
    """`"cuda"` with no index means the current device, which torch's key mostly leaves out.

    A rule or an op may say it too. So the fact is left out only where the inputs give it away.
    """
    torch = sys.modules["torch"]
    if not torch.accelerator.is_available():
        return {}
    current = torch.accelerator.current_device_index()
    given = {value.device.index for value in inputs if torch.is_tensor(value)} - {None}
    is_implied = given == {current} and not any(map(names_no_index, nodes))
    return {} if is_implied else {CURRENT_DEVICE: str(current)}


def names_no_index(node: Any) -> bool:
    device = sys.modules["torch"].device
    parts = (node.target, *node.args, *node.kwargs.values())
    return any(str(part) in ("cuda", "xpu") for part in parts if type(part) in (str, device))


def tuning_facts() -> dict[str, str]:
    """Return the facts of a result that was measured on the current device."""
    models = _models()
    if len(models) > 1:
        return {"gpu": models[sys.modules["torch"].accelerator.current_device_index()]}
    return model_facts()
