"""One small C++ kernel whose result depends on the vector width being right."""

import torch
from probe import report

x = torch.linspace(-3, 3, 1001)


def function(x):
    return (x.sin() * 2).softmax(0)


torch.testing.assert_close(torch.compile(function)(x), function(x))
report()
