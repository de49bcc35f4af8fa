"""A small compiler, which stands for any JIT. It turns a C expression in `x` into a function."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path


def build(source: str, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "gcc")
    options = ["-O2", "-march=native", "-shared", "-fPIC", "-x", "c"]
    subprocess.run([*compiler, *options, "-o", library, "-"], input=source.encode(), check=True)


def jit(expression: str) -> Callable[[float], float]:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "function.so")
        build(f"double function(double x) {{ return {expression}; }}", library)
        function = ctypes.CDLL(str(library)).function
    function.argtypes, function.restype = [ctypes.c_double], ctypes.c_double
    return function
