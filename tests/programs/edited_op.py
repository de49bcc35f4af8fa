"""A custom op whose backward multiplies by the first argument."""

import sys

import torch
from probe import report


@torch.library.custom_op("demo::scale", mutates_args=())
def scale(x: torch.Tensor) -> torch.Tensor:
    return x * 2


scale.register_fake(torch.empty_like)
scale.register_autograd(eval(f"lambda context, g: g * {sys.argv[1]}"))

x = torch.ones(4, requires_grad=True)
torch.compile(lambda x: scale(x))(x).backward(torch.ones(4))
report(gradient=x.grad[0].item())
