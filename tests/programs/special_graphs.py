import sys

import torch
from probe import report

torch.manual_seed(0)


def function(x):
    return x.sin() * 2


if sys.argv[1] == "jagged":
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(5, 4)], layout=torch.jagged)
    got = torch.compile(function)(x)
    torch.testing.assert_close(got.unbind(), function(x).unbind())
    assert got.shape == x.shape
else:
    x = torch.randn(8)
    torch.testing.assert_close(
        torch.compile(function, options={"cpp_wrapper": True})(x), function(x)
    )
report()
