"""One dynamic graph at the given sizes. Its code differs below and above 4096 elements."""

import sys

import torch
from probe import report


def function(x):
    return x.softmax(0)


compiled = torch.compile(function, dynamic=True)
for size in sys.argv[1:]:
    x = torch.randn(int(size))
    torch.testing.assert_close(compiled(x), function(x))
report()
