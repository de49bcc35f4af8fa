"""Imports torch's compiler once, and runs each program in a fork. See `tests/forks.py`."""

import gc
import importlib.util
import json
import os
import runpy
import signal
import sys
import tempfile

import redis  # noqa: F401 - most programs would import it
import torch
import torch._dynamo.backends.inductor
import torch._inductor.compile_fx
import torch._inductor.scheduler
from torch._inductor import codecache, config

from cachekit import plugin_manager, runtime

LONGEST_RUN_SECONDS = 1200


def next_request():
    """Return a request in its fork. In the server, report each fork's exit and go on."""
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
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
    signal.alarm(LONGEST_RUN_SECONDS)

    runtime._stop()
    runtime._process.forked = False
    plugin_manager.installed.cache_clear()
    runtime.start_from_environment()


codecache.torch_key()
if importlib.util.find_spec("triton"):
    from triton.runtime.cache import triton_key

    triton_key()
assert not torch.cuda.is_initialized()
gc.freeze()

request = next_request()
become(request["root"], request["env"])
sys.argv = request["arguments"]
runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
