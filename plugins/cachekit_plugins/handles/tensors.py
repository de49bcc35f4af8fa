"""Tensors. torch's own pickling keeps sizes, strides and offsets; these rules add what it loses."""

import ctypes
import sys
from typing import Any

from cachekit import Refused, Token


def storage_bytes(storage: Any) -> bytes:
    on_host = storage.cpu()
    return ctypes.string_at(on_host.data_ptr(), on_host.nbytes()) if on_host.nbytes() else b""


def _strip_tensor(tensor: Any) -> Token | None:
    import torch

    symmetric = sys.modules.get("torch.distributed._symmetric_memory")
    is_symmetric = getattr(symmetric, "is_symm_mem_tensor", None)
    if is_symmetric and type(tensor) is torch.Tensor and tensor.is_cuda and is_symmetric(tensor):
        raise Refused("a tensor in symmetric memory means nothing in another process")
    if tensor.layout is torch.jagged:
        return _strip_jagged(tensor)
    # torch pickles float8 and other new dtypes in a way that only `torch.load` can read.
    if type(tensor) is torch.Tensor and tensor.dtype in torch.storage._new_dtypes():
        geometry = (tensor.storage_offset(), tuple(tensor.shape), tensor.stride())
        data = (tensor.untyped_storage(), tensor.dtype, geometry, tensor.requires_grad)
        return Token("tensor", data)
    return None


def _make_tensor(data: Any) -> Any:
    import torch

    storage, dtype, geometry, requires_grad = data
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)
    return tensor.requires_grad_(requires_grad)


def _strip_jagged(tensor: Any) -> Token:
    # torch's way clears caches on the live tensor, and keeps a size symbol of this process.
    lengths = {
        "min_seqlen": tensor._maybe_min_seqlen,
        "max_seqlen": tensor._maybe_max_seqlen,
        "jagged_dim": tensor._ragged_idx,
    }
    parts = (tensor._values.detach(), tensor._offsets, tensor._lengths)
    return Token("jagged_tensor", (parts, lengths, tensor.requires_grad))


def _make_jagged(data: Any) -> Any:
    from torch.nested._internal import nested_tensor

    (values, offsets, lengths), options, requires_grad = data
    options["ragged_idx"] = options.pop("jagged_dim")
    if lengths is None:
        tensor = nested_tensor.nested_view_from_values_offsets(values, offsets, **options)
    else:
        make = nested_tensor.nested_view_from_values_offsets_lengths
        tensor = make(values, offsets, lengths, **options)
    return tensor.detach().requires_grad_() if requires_grad else tensor


def _strip_typed_storage(storage: Any) -> Token:
    # torch wraps the memory anew for each tensor, so views of one buffer would come back apart.
    return Token("typed_storage", (storage._untyped_storage, storage.dtype))


def _make_typed_storage(data: Any) -> Any:
    import torch

    return torch.storage.TypedStorage(wrap_storage=data[0], dtype=data[1], _internal=True)


def _strip_storage(storage: Any) -> Token:
    return Token("storage", (storage_bytes(storage), str(storage.device)))


def _make_storage(data: Any) -> Any:
    import torch

    content, device = data
    storage = torch.UntypedStorage(len(content), device="cpu")
    ctypes.memmove(storage.data_ptr(), content, len(content))
    return storage if device == "cpu" else storage.to(device=torch.device(device))


STRIP = {
    "torch:Tensor": _strip_tensor,
    "torch:TypedStorage": _strip_typed_storage,
    "torch:UntypedStorage": _strip_storage,
}
REHYDRATE = {
    "tensor": _make_tensor,
    "jagged_tensor": _make_jagged,
    "typed_storage": _make_typed_storage,
    "storage": _make_storage,
}
