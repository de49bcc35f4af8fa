"""A hand-written Triton kernel, built for explicit targets so that no GPU is needed."""

import hashlib
import sys

import torch  # noqa: F401 - this import is what turns the cache on
import triton
import triton.language as tl
from probe import report
from triton.backends.compiler import GPUTarget

TARGETS = {
    "90": GPUTarget("cuda", 90, 32),
    "80": GPUTarget("cuda", 80, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx90a": GPUTarget("hip", "gfx90a", 64),
}


@triton.jit
def double(x_ptr, out_ptr, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + offsets, tl.load(x_ptr + offsets) * 2)


def build(target, block=128):
    """The binary's digest, and whether Triton says that it ran its compiler."""
    hits = []
    triton.knobs.compilation.listener = lambda **event: hits.append(event["cache_hit"])
    signature = {"x_ptr": "*fp32", "out_ptr": "*fp32", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(double, signature, {"BLOCK": block})
    kernel = triton.compile(source, target=TARGETS[target])
    return {"binary": hashlib.sha256(kernel.kernel).hexdigest(), "compiled": hits == [False]}


if __name__ == "__main__":
    report(**{target: build(target) for target in sys.argv[1:]})
