"""Runs many small programs, each in a fork of its own with empty folders, and compares with eager.

A program defines `f`, and may define `run(f)`, `OPTIONS` for `torch.compile`, and `NOTES`. If
it changes the compiler, `expected` is what `f` should then compute. A program that compiles by
itself defines `main` instead, whose result is reported as it is.

The first argument is the file `cases.json`, or a port over which the programs come one at a time.
Any others name modules that are imported once for all programs.
"""

import gc
import importlib
import json
import os
import signal
import socket
import sys
import tempfile
import traceback
from pathlib import Path

import torch
from probe import report
from torch._dynamo.utils import counters

import cachekit
from cachekit import runtime

LONGEST_SECONDS = 600
HEADER = """\
import collections, contextlib, contextvars, dataclasses, enum, functools, importlib.metadata
import argparse, inspect, math, os, sys, types
import torch
import torch.nn.functional as F
from torch import nn
X = torch.linspace(-2, 2, 12).reshape(3, 4)
def run(f): return f(X.clone())
def gradient(f): return torch.autograd.grad(f(x := X.clone().requires_grad_()).sum(), x)
def using_backward(rule, name='cases::copy'):
    def copy(x: torch.Tensor) -> torch.Tensor: return x + 0
    op = torch.library.custom_op(name, copy, mutates_args=())
    op.register_fake(torch.empty_like); op.register_autograd(rule)
    return lambda x: op(x).cos()
def join(rank, size):
    from torch.testing._internal.distributed.fake_pg import FakeStore
    torch.distributed.init_process_group('fake', store=FakeStore(), rank=rank, world_size=size)
"""
# Every operator runs as it does in eager, so that no program waits for a C++ compiler.
torch._inductor.config.fallback_by_default = True
torch._inductor.config.compile_threads = 1


def plain(result):
    def leaf(value):
        if isinstance(value, torch.Tensor):
            return [
                str(value.dtype),
                value.requires_grad,
                value.double().round(decimals=4).tolist(),
            ]
        return repr(value)

    return [leaf(value) for value in torch.utils._pytree.tree_leaves(result)]


def made_names(module):
    return sorted(name for name in vars(module) if name[:2] == "__" and name[-2:] != "__")


def beside_eager(module):
    got = plain(module.run(torch.compile(module.f, **getattr(module, "OPTIONS", {}))))
    findings = {
        "got": got,
        "traced": counters["stats"]["calls_captured"],
        "made_names": made_names(module),
        "first_line": HEADER.count("\n") + 1,
        "notes": list(getattr(module, "NOTES", ())),
    }
    with torch.compiler.set_stance("force_eager"):
        findings["eager"] = plain(module.run(getattr(module, "expected", module.f)))
    return findings


def run_case(tag, source):
    folder = Path(tempfile.mkdtemp())
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    torch.compiler.config.cache_key_tag = tag
    program, *others = source.split("# file ")
    for name, _, text in (file.partition("\n") for file in ["program\n" + program, *others]):
        (folder / f"{name}.py").write_text(HEADER + text)
    sys.path.insert(0, str(folder))
    torch.manual_seed(0)
    module = importlib.import_module("program")
    counters.clear()
    findings = {"got": module.main()} if hasattr(module, "main") else beside_eager(module)
    if layers := runtime._process.layers:
        layers._seams["traces"].undo()  # It reports traces that are unfinished.
    stats = cachekit.stats()
    kinds = {kind: stats["kinds"].get(kind, {}) for kind in ("trace", "aot", "fx")}
    return {**findings, **kinds, "faults": stats["faults"]}


def in_a_fork(tag, source):
    with tempfile.TemporaryFile("w+") as answer:
        if (child := os.fork()) == 0:
            print(f"program: {tag}", file=sys.stderr)
            signal.alarm(LONGEST_SECONDS)
            try:
                json.dump(run_case(tag, source), answer)
            except BaseException:  # noqa: BLE001 - the test shows it
                json.dump({"error": traceback.format_exc()}, answer)
            answer.flush()
            os._exit(0)
        os.waitpid(child, 0)
        answer.seek(0)
        return json.load(answer)


for preloaded in sys.argv[2:]:
    importlib.import_module(preloaded)
# Once, what each first compile would set up. The tag keeps it from being a hit.
# It has no backward, since that would forbid one in the forks.
with torch.compiler.config.patch(cache_key_tag=str(os.getpid())):
    torch.compile(lambda x: torch.nn.functional.relu(x @ x))(torch.ones(2, 2))
cachekit.flush()
gc.freeze()
if sys.argv[1] == "cases.json":
    report(results=[in_a_fork(*case) for case in json.loads(Path(sys.argv[1]).read_text())])
else:
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
        for line in (channel := connection.makefile("rw")):
            print(json.dumps(in_a_fork(*json.loads(line))), file=channel, flush=True)
