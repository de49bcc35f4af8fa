"""Compiles one graph in the way that the argument names, and reports the gate's error."""

import sys
from pathlib import Path

import torch
from probe import report
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

import cachekit

way, x = sys.argv[1], torch.ones(4)


class Opaque(CustomGraphPass):
    def uuid(self):
        return "opaque"

    def __call__(self, graph):
        Path(__file__).read_text()


def compile_with(**options):
    return lambda: torch.compile(torch.sin, options=options)(x)


def without_caches():
    with torch.compiler.config.patch(force_disable_caches=True):
        compile_with()()


def with_a_pass(custom_pass):
    with config.patch(post_grad_custom_post_pass=custom_pass):
        compile_with()()


def exported():
    torch._inductor.aot_compile(torch.export.export(torch.nn.ReLU(), (x,)).module(), (x,))


WAYS = {
    "caches disabled": without_caches,
    "remote cache off": compile_with(fx_graph_remote_cache=False),
    "graph cache off": compile_with(fx_graph_cache=False),
    "uncacheable": lambda: with_a_pass(lambda graph: None),
    "opaque": lambda: with_a_pass(Opaque()),
    "exported": exported,
    "disabled": lambda: cachekit.disable() or compile_with()(),
}
try:
    WAYS.get(way, compile_with())()
    report()
except cachekit.NotWarm as error:
    report(error=str(error))
