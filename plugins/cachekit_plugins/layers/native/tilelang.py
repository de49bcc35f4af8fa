"""TileLang's runs of nvcc and of the host's compiler.

TileLang still lowers each kernel, which is a small part of its time. So the key has the generated
code, and a user's callback or a patched pass cannot get another's binary.
"""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, digest, provisional
from cachekit_plugins.common import releases
from cachekit_plugins.layers.native import build_entries

_CALLERS = (
    *("tilelang.contrib.nvcc", "tilelang.contrib.cc", "tilelang.jit.adapter.libgen"),
    "tvm.contrib.cc",
)
_KERNEL = re.compile(
    r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)|__tvm_ffi_(\w+)\(void\* self"
)
_RANDOM_SOURCE = re.compile(r"tmp\w{8}\.(cu|cpp)")
_NEARBY = re.compile(rb"include[\s(]*[^\s(<]")


class _Command:
    """Stands for the `Popen` of a compiler, whose caller only waits for its output."""

    def __init__(self, cache: Cache, command: Sequence[str], options: dict[str, Any]) -> None:
        self._cache, self._command, self._options = cache, list(map(str, command)), options
        self.returncode: int | None = None

    def run(self, timeout: float | None = None) -> subprocess.CompletedProcess[bytes]:
        command, options = self._command, {"timeout": timeout, **self._options}
        cwd, env = os.path.abspath(options.get("cwd") or "."), options.get("env") or os.environ

        def run() -> subprocess.CompletedProcess[bytes]:
            return subprocess.run(command, **options)

        return build_entries.run_command(
            self._cache, _name_in(command), command, cwd, dict(env), run
        )

    def communicate(self, timeout: float | None = None) -> tuple[bytes, None]:
        if self.returncode is not None:  # After a timeout, TileLang asks for the rest.
            return b"", None
        self.returncode = -1
        result = self.run(timeout)
        self.returncode = result.returncode
        return result.stdout, None

    def kill(self) -> None:
        """`subprocess.run` has done so."""


def _name_in(command: Sequence[str]) -> str:
    sources = [Path(word) for word in command if word.endswith((".cu", ".c", ".cpp"))]
    match = sources and sources[0].exists() and _KERNEL.search(sources[0].read_text("latin-1"))
    return (match[1] or f"{match[2]}'s launcher") if match else "a TileLang kernel"


class _Subprocess:
    """Takes the place of the module `subprocess` in those of TileLang that run a compiler."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(subprocess, name)

    def Popen(self, command: Sequence[str], **options: Any) -> Any:
        if not _is_a_build(command):
            return subprocess.Popen(command, **options)
        return _Command(self._cache, command, options)

    def run(self, command: Sequence[str], **options: Any) -> Any:
        if not _is_a_build(command):
            return subprocess.run(command, **options)
        with _with_a_fixed_name(command) as renamed:
            return _Command(self._cache, renamed, options).run()


@contextlib.contextmanager
def _with_a_fixed_name(command: Sequence[str]) -> Iterator[list[str]]:
    """The Cython backend gives its source a random name, which no other machine would have."""
    words = list(map(str, command))
    with tempfile.TemporaryDirectory() as folder:
        for index, path in enumerate(map(Path, words)):
            # A source that may include one of its neighbours has to stay beside it.
            if _RANDOM_SOURCE.fullmatch(path.name) and not _NEARBY.search(
                text := path.read_bytes()
            ):
                words[index] = os.path.join(folder, f"kernel{index}{path.suffix}")
                Path(words[index]).write_bytes(text)
        yield words


def _is_a_build(command: Sequence[str]) -> bool:
    return "-o" in command and os.path.basename(command[0]) != "nvdisasm"


def _is_tilelangs(cache: Cache, module: ModuleType) -> bool:
    """A program may also use TVM by itself."""
    return "tilelang" in sys.modules


LAYER = Layer(
    "tilelang",
    {"tilelang": releases.check("tilelang", "0.1")},
    kinds=[build_entries.NATIVE],
    enforces_gate=True,
)


@LAYER.patches.set(
    *(f"{module}:subprocess" for module in _CALLERS), requires="subprocess", when=_is_tilelangs
)
def _watch_commands(cache: Cache) -> _Subprocess:
    """Serves each run of a compiler, or has it done once for the fleet."""
    return _Subprocess(cache)


@LAYER.wrap(
    "tilelang.cache.kernel_cache:KernelCache._generate_key",
    "tilelang.cache.cuda_binary_cache:CUDABinaryCache.make_key",
)
def _make_key(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> str:
    """Passes over TileLang's own copies once an entry has been revoked."""
    key, marks = str(original(*args, **kwargs)), provisional.revocations(cache)
    return digest(key, marks) if marks else key
