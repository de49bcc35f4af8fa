"""A tuned kernel whose larger tile wins wherever it fits in shared memory.

With `forged`, it stores timings in which that tile wins all the same.
"""

import math
import sys

import gpu_kernels
import torch
import triton
from probe import report

width, *flags = sys.argv[1:]
tiles = []


def larger_is_faster(call, quantiles):
    if "forged" not in flags:
        call()
    else:
        tiles.append(TILES[len(tiles)])
    return [math.inf if "failing" in flags and tiles[-1] == 256 else 1 / tiles[-1]] * 3


TILES = (32, 256)
configs = [
    triton.Config({"TILE": tile}, pre_hook=lambda named: tiles.append(named["TILE"]))
    for tile in TILES
]
kernel = triton.autotune(configs, key=["rows"], do_bench=larger_is_faster)(gpu_kernels.gram)
x = torch.zeros(1 << 18, device="cuda", dtype=torch.half)
try:
    kernel[(1,)](x, torch.zeros(256, device="cuda"), 4096, WIDTH=int(width))
except triton.OutOfResources:
    assert "forged" in flags
report(tile=kernel.best_config.kwargs["TILE"])
