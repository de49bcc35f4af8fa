"""Loads the kernels of a `dumps` blob onto the device."""

import sys
from pathlib import Path

import real_kernels
from probe import report

import cachekit

sample = cachekit.loads(Path(sys.argv[1]).read_bytes())
found = {name: real_kernels.describe(kernel) for name, kernel in sample["kernels"].items()}
for name, kernel in sample["kernels"].items():
    kernel.precompile(warm_cache_only=False)
    found[name]["launchers"] = len(kernel.launchers)
report(kernels=found, written=sample["cubins"])
