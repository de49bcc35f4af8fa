"""Hand-written kernels for the GPU suite."""

import torch
import triton
import triton.language as tl


def _add(x_ptr, out_ptr, size, AMOUNT: tl.constexpr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < size
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets, mask) + AMOUNT, mask)


def tuned_add(blocks=(128, 1024), key=("size",), **options):
    configs = [triton.Config({"BLOCK": block}) for block in blocks]
    return triton.autotune(configs, key=list(key), **options)(triton.jit(_add))


def add(kernel, x, amount):
    out, size = torch.empty_like(x), x.numel()
    kernel[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](x, out, size, AMOUNT=amount)
    return out


@triton.jit
def gram(x_ptr, out_ptr, rows, WIDTH: tl.constexpr, TILE: tl.constexpr):
    """Its shared memory grows with `WIDTH` times `TILE`."""
    down, across = tl.arange(0, TILE), tl.arange(0, WIDTH)
    left = tl.load(x_ptr + down[:, None] * WIDTH + across[None, :])
    right = tl.load(x_ptr + rows + across[:, None] + down[None, :] * WIDTH)
    tl.store(out_ptr + down, tl.max(tl.dot(left, right), 0))
