"""Starts a machine's program as a fork of a process that has only imported torch's compiler.

Importing torch takes longer than most programs. A fork is still a new process with empty folders,
and its server has compiled nothing. Machines take turns between two servers, so that a writer and
its reader share neither their hash seed nor their addresses.
"""

import contextlib
import json
import os
import signal
import subprocess
import time
from pathlib import Path

from scripts.machines import Machine

SERVER = Path(__file__).parent / "programs" / "fork_server.py"
# These variables may be read while torch is imported.
_READ_AT_IMPORT = ("TORCH", "TRITON", "ATEN", "OMP", "PYTHON", "LD_", "CUDA", "CXX")
# A server is started for each combination of these. With any other, the program is not forked.
_CHOOSE_THE_SERVER = (
    *("PYTHONPATH", "PYTHONHASHSEED", "OMP_NUM_THREADS", "TORCHINDUCTOR_VEC_ISA_OK"),
    *("LD_PRELOAD", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_INC_PATH", "NULLGPU_DEVICES"),
)
_FOLDERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_SET_IN_THE_FORK = (
    *_FOLDERS,
    *("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBCUDA_PATH"),
    "TORCHINDUCTOR_COMPILE_THREADS",
)


def can_fork(env):
    """Only with cachekit on and nothing unusual, since that is how the servers import torch."""
    unusual = [
        name
        for name, value in env.items()
        if name.startswith(_READ_AT_IMPORT)
        and name not in (*_CHOOSE_THE_SERVER, *_SET_IN_THE_FORK)
        and os.environ.get(name) != value
    ]
    is_on = env.get("CACHEKIT_URL") and "CACHEKIT_DISABLE" not in env
    return bool(is_on) and not unusual and all(name in env for name in _FOLDERS)


class Fork:
    """A running program, with the part of `Popen` that the tests use."""

    def __init__(self, pid, args, exit_file):
        self.pid, self.args, self.returncode = pid, args, None
        self._exit_file = exit_file

    def poll(self):
        if self.returncode is None and (text := self._exit_file.read_text()).endswith("\n"):
            self.returncode = int(text)
        return self.returncode

    def wait(self, timeout):
        give_up = time.monotonic() + timeout
        while self.poll() is None and time.monotonic() < give_up:
            time.sleep(0.02)

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            if self.poll() is None:
                os.kill(self.pid, signal.SIGKILL)


class ForkServers:
    def __init__(self, root, prepare):
        self._root, self._prepare, self._servers = root, prepare, {}

    def start(self, machine, arguments, env, turn):
        env = {"PYTHONHASHSEED": str(1 + turn % 2), **env}
        server = self._server_for({name: env[name] for name in _CHOOSE_THE_SERVER if name in env})
        request = {"arguments": list(map(str, arguments)), "env": env, "root": str(machine.root)}
        (exit_file := machine.root / "exit").write_text("")
        print(json.dumps(request), file=server.stdin, flush=True)
        return Fork(int(server.stdout.readline()), arguments, exit_file)

    def close(self):
        for server in self._servers.values():
            server.kill()
            server.communicate()

    def _server_for(self, env):
        key = json.dumps(env)
        if key not in self._servers or self._servers[key].poll() is not None:
            root = self._root / f"server{len(list(self._root.iterdir()))}"
            host = Machine(root, {**env, "CACHEKIT_URL": str(root / "store")})
            self._prepare(host)
            self._servers[key] = subprocess.Popen(
                [host.python, host.copy_in(SERVER)],
                cwd=root / "work",
                # torch 2.11 would start CUDA in Inductor's import, and no fork could use it.
                env={**host.env, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        return self._servers[key]
