"""A server's model, for the batch size that the argument names."""

import sys

import torch
from probe import report

import cachekit

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
if "another model" in sys.argv:
    model = torch.nn.Sequential(torch.nn.Conv1d(int(sys.argv[1]), 2, 1, bias=False))
torch._dynamo.config.suppress_errors = True  # The gate must get past even this.
try:
    with torch.no_grad():
        torch.compile(model)(torch.ones(int(sys.argv[1]), 4))
        torch.compile(lambda: None)()  # Dynamo finds no graph in this frame.
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    report()
except cachekit.CachekitError as error:
    report(error=str(error))
