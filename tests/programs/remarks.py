"""Each line of its model has a remark that must not reach the store."""

import sys

import torch
from probe import report

device, mode = sys.argv[1:]


class Model(torch.nn.Linear):
    def forward(self, x):
        private_name = super().forward(x).sin() * x.shape[0]  # private: "quoted", ünïcode
        torch._dynamo.graph_break()
        return torch.add(  # private
            private_name.cos(),  # private
            1,
        ).sum()


model = torch.compile(Model(8, 8, device=device), dynamic=True, mode=mode)
model(torch.ones(4, 8, device=device)).backward()
report()
