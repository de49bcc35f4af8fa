"""Compiles, turns the cache off and on again, and counts what is left of it in between."""

import gc
import inspect
import os
import sys
import weakref

import matmul
import torch
from probe import report
from torch._inductor.utils import fresh_cache

import cachekit
from cachekit import runtime


def is_patch(value):
    code = getattr(getattr(value, "__func__", value), "__code__", None)
    return code is not None and "cachekit" in code.co_filename


def count():
    gc.collect()
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("torch._")]
    members = [value for module in modules for value in vars(module).values()]
    members += [value for cls in members if type(cls) is type for value in vars(cls).values()]
    functions = [
        m for m in members if inspect.isfunction(m) or type(m) in (staticmethod, classmethod)
    ]
    return {
        "patches": sum(map(is_patch, functions)),
        "states": sum(state() is not None for state in states),
    }


matmul.step()
states = [weakref.ref(state) for state in runtime._process.cache._states.values()]
findings = {"while on": count()}
cachekit.disable()
findings["afterwards"] = count()

cachekit.enable(os.environ["CACHEKIT_URL"])
torch._dynamo.reset()
with fresh_cache():
    matmul.step()
report(**findings, **{"hits when on again": cachekit.stats()["hits"]})
