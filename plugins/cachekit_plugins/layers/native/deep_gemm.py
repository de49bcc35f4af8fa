"""DeepGEMM's kernels, in its own package and in vLLM's copy.

It runs nvcc from C++. So it is given another program by that name, which hands the command back to
a thread of this process.
"""

import atexit
import contextlib
import marshal
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from types import ModuleType

from cachekit import Cache, CachekitError, Layer, Patch, Patches, SeamMismatch, Seams, provisional
from cachekit_plugins.common import releases
from cachekit_plugins.layers.native import build_entries

_KNOWN = {"deep_gemm": ("0.2",), "vllm.third_party.deep_gemm": ("2.8", "2.9")}
_PROGRAM = str(Path(__file__).with_name("nvcc"))
_COMPILER, _FOR_ALL_JITS = "DG_JIT_NVCC_COMPILER", "DJ_JIT_NVCC_COMPILER"
_SOCKET = "_CACHEKIT_NVCC_SOCKET"
_KERNEL = re.compile(r"&\s*(\w+)\s*[<)]")


class _Server:
    """Its socket is in a folder that only this user can enter, since it runs what it is sent."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._pid = cache, os.getpid()
        self._folder = tempfile.mkdtemp(prefix="cachekit-")
        self.path = os.path.join(self._folder, "nvcc")
        self._listener = socket.socket(socket.AF_UNIX)
        atexit.register(self.close)
        self._listener.bind(self.path)
        self._listener.listen()
        threading.Thread(target=self._accept, name="cachekit-nvcc", daemon=True).start()

    def close(self) -> None:
        if os.getpid() == self._pid:
            shutil.rmtree(self._folder, ignore_errors=True)
            with contextlib.suppress(OSError), self._listener:
                self._listener.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection = self._listener.accept()[0]
                threading.Thread(target=self._answer, args=[connection], daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        """A client that gets no answer runs nvcc by itself."""
        with connection, contextlib.suppress(OSError, EOFError):
            connection.sendall(b"!")
            with connection.makefile("rb") as stream:
                request = marshal.loads(stream.read())
            try:
                with self._cache.suppress_errors(build_entries.NATIVE.name, "serve a kernel"):
                    connection.sendall(marshal.dumps(self._compile(*request)))
            except CachekitError as error:  # The gate or strict mode fails the job.
                connection.sendall(marshal.dumps((1, f"cachekit: {error}\n".encode())))

    def _compile(self, command: list[str], cwd: str, env: dict[str, str]) -> tuple[int, bytes]:
        def run() -> subprocess.CompletedProcess[bytes]:
            both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            return subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, **both)  # type: ignore[call-overload,no-any-return]

        if not shutil.which(
            command[0], path=env.get("PATH")
        ):  # It asks even where it builds nothing.
            return 127, f"{command[0]}: not found\n".encode()
        if "--version" in command:
            # DeepGEMM hashes this answer, so it passes over its own copies after a revocation.
            result, marks = run(), provisional.revocations(self._cache)
            return result.returncode, result.stdout + marks.encode()
        source = Path(cwd, command[1])
        match = source.is_file() and _KERNEL.search(source.read_text("latin-1"))
        name = match[1] if match else "a DeepGEMM kernel"
        result = build_entries.run_command(self._cache, name, command, cwd, env, run)
        return result.returncode, result.stdout


class _Serving:
    """Both copies of DeepGEMM read one variable, so they share a server."""

    server: _Server | None = None


def _attach(cache: Cache, module: ModuleType, seams: Seams) -> None:
    releases.require_known(module.__name__, str(module.__version__), _KNOWN[module.__name__])
    # DeepGEMM puts the path into a command without quotes.
    if not os.access(_PROGRAM, os.X_OK) or not re.fullmatch(r"[\w./@+-]+", _PROGRAM):
        raise SeamMismatch(f"DeepGEMM could not run {_PROGRAM}")
    if (serving := cache.state(_Serving)).server:
        return
    serving.server = _Server(cache)
    seams.on_undo(serving.server.close)
    # These stay, since DeepGEMM keeps the program's path. Without the socket, that is just nvcc.
    if (theirs := os.environ.get(_COMPILER) or os.environ.get(_FOR_ALL_JITS, "")) != _PROGRAM:
        os.environ["_CACHEKIT_NVCC"] = theirs and os.path.abspath(theirs)
    os.environ |= {_COMPILER: _PROGRAM, _SOCKET: serving.server.path}
    os.environ["_CACHEKIT_NVCC_PYTHON"] = sys.executable


LAYER = Layer(
    "deep_gemm",
    dict.fromkeys(_KNOWN, _attach),
    patches=Patches([Patch(f"deep_gemm:{_COMPILER}", "Hands each run of nvcc to this process.")]),
    kinds=[build_entries.NATIVE],
    enforces_gate=True,
)
