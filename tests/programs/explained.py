"""One function, with the one difference that the argument names."""

import sys

import torch
from probe import report

change = sys.argv[1]


def square(x):
    return x @ x


x = torch.ones(4, 4, dtype=torch.float64 if change == "dtype" else torch.float32)
options = {"max_fusion_size": 32 if change == "option" else 64}
torch.compile(square, options=options)(torch.ones(6, 6) if change == "shape" else x)
report()
