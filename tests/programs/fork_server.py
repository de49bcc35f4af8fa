"""Imports torch's compiler once, and runs each program in a fork. See `tests/forks.py`."""

import contextlib
import gc
import importlib.util
import json
import os
import pkgutil
import runpy
import signal
import sys
import tempfile
from pathlib import Path

import redis  # noqa: F401 - most programs would import it
import torch
import torch._dynamo.backends.inductor
import torch._inductor.compile_fx
import torch._inductor.scheduler
from torch._inductor import codecache, config

from cachekit import plugin_manager, runtime

# torch imports these during a first compile. Some exist only in some of its versions.
LATE_IMPORTS = """
    sympy.combinatorics sympy.tensor.tensor torch._inductor.choices torch._inductor.tiling_utils
    torch._inductor.codegen.cpp_wrapper_gpu torch._inductor.codegen.cuda_combined_scheduling
    torch._inductor.codegen.halide torch._inductor.codegen.mps torch._inductor.codegen.pallas
    torch._inductor.codegen.wrapper_fxir torch._inductor.fx_passes.fuse_attention
    torch._inductor.fx_passes.pad_mm torch.export._trace
    triton.compiler.code_generator triton.experimental.gluon
""".split()  # noqa: SIM905
roots = {}


def warm_up():
    patterns = importlib.import_module("torch._inductor.fx_passes.serialized_patterns")
    listed = pkgutil.iter_modules(patterns.__path__, f"{patterns.__name__}.")
    for name in (*LATE_IMPORTS, *(module.name for module in listed)):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    torch._dynamo.list_backends()
    codecache.torch_key()
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton.runtime.cache").triton_key()
    # With a GPU this would start CUDA, which a fork could then not use.
    if "NULLGPU_DEVICES" not in os.environ and not os.path.exists("/dev/nvidiactl"):
        torch._inductor.fx_passes.joint_graph.lazy_init(torch.device("cpu"))


def report_exits(*_):
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            Path(roots.pop(ended[0]), "exit").write_text(f"{os.waitstatus_to_exitcode(ended[1])}\n")


def next_request():
    """Return a request in its fork. In the server, print each fork's pid and go on."""
    signal.signal(signal.SIGCHLD, report_exits)
    for request in map(json.loads, sys.stdin):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
        if child := os.fork():
            roots[child] = request["root"]
            print(child, flush=True)
        else:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        if not child:
            return request
    os._exit(0)


def become(root, env):
    """Take on a machine's folders and variables, as a new process there would."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(os.open(f"{root}/stderr.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(work := f"{root}/work")
    sys.path[0], tempfile.tempdir = work, None
    config.compile_threads = config.decide_compile_threads()

    runtime._stop()
    runtime._process.forked = False
    plugin_manager.installed.cache_clear()
    runtime.start_from_environment()


warm_up()
assert not torch.cuda.is_initialized()
gc.freeze()

request = next_request()
become(request["root"], request["env"])
sys.argv = request["arguments"]
runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
