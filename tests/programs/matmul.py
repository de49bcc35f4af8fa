"""A graph with no generated code in it, which compiles in a moment."""

import torch
from probe import report


def function(x):
    return x @ x


def step(size=4, **options):
    x = torch.randn(size, size)
    torch.testing.assert_close(torch.compile(function, options=options or None)(x), function(x))


if __name__ == "__main__":
    step()
    report()
