"""Inference as it is deployed, for each seed of the weights. It is compared with eager."""

import sys
import tempfile

import torch
from probe import report


def model(seed, width):
    torch.manual_seed(seed)
    # The last bias is small enough for torch to write it into the code.
    layers = torch.nn.Linear(width, 4, bias=False), torch.nn.Tanh(), torch.nn.Linear(4, 4)
    return torch.nn.Sequential(*layers).eval()


def packaged(module, x):
    path = f"{tempfile.mkdtemp()}/model.pt2"
    torch._inductor.aoti_compile_and_package(torch.export.export(module, (x,)), package_path=path)
    return torch._inductor.aoti_load_package(path)


def frozen(module, x):
    torch._dynamo.reset()
    torch._inductor.config.freezing = True
    return torch.compile(module)


how, width, *seeds = sys.argv[1:]
weights = []
for seed in seeds:
    module, x = model(int(seed), int(width)), torch.randn(2, int(width))
    with torch.no_grad():
        torch.testing.assert_close(globals()[how](module, x)(x), module(x))
    weights += [weight.detach().numpy().tobytes().hex() for weight in module.parameters()]
report(weights=weights)
