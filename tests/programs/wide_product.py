"""Launches a product whose tiles need more shared memory than a kernel gets unasked."""

import torch
import triton
import triton.language as tl
from probe import report


@triton.jit
def square(source, target, SIDE: tl.constexpr):
    places = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    tile, other = tl.load(source + places), tl.load(source + SIDE * SIDE + places)
    tl.store(target + places, tl.dot(tile, other))


tiles = torch.zeros(2, 128, 128, dtype=torch.half, device="cuda")
report(shared=square[(1,)](tiles, torch.zeros(128, 128, device="cuda"), 128).metadata.shared)
