"""The packages that build with ninja. Each holds its own lock on the folder while we are called."""

import contextlib
import os
import tempfile
from pathlib import Path
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, digest, provisional
from cachekit_plugins.common import releases
from cachekit_plugins.layers.native import ninja
from cachekit_plugins.layers.native.build_entries import NATIVE

_TVM_FFI, _FLASHINFER = "tvm_ffi.cpp.extension", "flashinfer.jit.cpp_ext"
_SGLANG = "sglang.kernels.jit.utils.compile"


def _layer(name: str, *known: str) -> Layer:
    return Layer(name, {name: releases.check(name, *known)}, kinds=[NATIVE], enforces_gate=True)


CPP_EXTENSION = Layer("cpp_extension", kinds=[NATIVE], enforces_gate=True)
TVM_FFI = _layer("tvm_ffi", "0.1")
FLASHINFER = _layer("flashinfer", "0.7")
SGLANG = _layer("sglang", "1.0")
LAYERS = (CPP_EXTENSION, TVM_FFI, FLASHINFER, SGLANG)


@CPP_EXTENSION.wrap("torch.utils.cpp_extension:_run_ninja_build")
def _build_extension(
    cache: Cache, original: Any, build_directory: str, *args: Any, **kwargs: Any
) -> None:
    """Serves an extension, or has it built once for the fleet."""
    ninja.run(cache, build_directory, lambda: original(build_directory, *args, **kwargs))


@TVM_FFI.wrap(f"{_TVM_FFI}:build_ninja")
def _build_module(cache: Cache, original: Any, build_dir: str) -> None:
    """Serves a module, or has it built once for the fleet."""
    ninja.run(cache, build_dir, lambda: original(build_dir))


@FLASHINFER.wrap(f"{_FLASHINFER}:run_ninja")
def _build_kernels(
    cache: Cache, original: Any, workdir: Path, ninja_file: Path, *args: Any, **kwargs: Any
) -> None:
    """Serves each module, and has the others built side by side."""
    lines = ninja_file.read_text().splitlines()
    modules = {
        line: line.removeprefix("subninja ") for line in lines if line.startswith("subninja ")
    }
    os.makedirs(folder := str(workdir.resolve()), exist_ok=True)
    with contextlib.ExitStack() as stack:
        attempts = {
            line: stack.enter_context(ninja.attempt(cache, "", folder, os.path.abspath(file)))
            for line, file in (modules or {"": str(ninja_file)}).items()
        }
        served = {line for line, (is_needed, _) in attempts.items() if not is_needed}
        if served == attempts.keys():
            return
        for build in filter(None, (build for _, build in attempts.values())):
            build.side_by_side = len(attempts) - len(served)
        if served:
            rest = stack.enter_context(tempfile.NamedTemporaryFile(suffix=".ninja"))
            ninja_file = Path(rest.name)
            ninja_file.write_text("".join(f"{line}\n" for line in lines if line not in served))
        original(workdir, ninja_file, *args, **kwargs)


@SGLANG.wrap(f"{_SGLANG}.ninja:build", requires="envs _BUILD_FILE")
def _build_in_staging(
    cache: Cache, module: ModuleType, original: Any, *, spec: Any, build_dir: Path, build_file: str
) -> Any:
    """Serves a module, with the depfile from which SGLang makes its own cache's key."""
    if module.envs.SGLANG_JIT_FORCE_RECOMPILE.get():
        cache.gate.begin_work(spec.module_name, NATIVE.name)
        return original(spec=spec, build_dir=build_dir, build_file=build_file)
    generated = {unit.filename: unit.source for unit in spec.translation_units() if unit.source}
    build_dir.mkdir(parents=True, exist_ok=True)
    for name, text in {**generated, module._BUILD_FILE: build_file}.items():
        (build_dir / name).write_text(text)
    folder = os.path.abspath(build_dir)
    with ninja.attempt(cache, spec.module_name, folder, keeps_notes=False) as (is_needed, build):
        if is_needed or not (build and build.inputs):
            stamps = build.plan.stamps if build else {}
            for name in generated:  # SGLang is about to write the same text again.
                stamps.pop(os.path.join(folder, name), None)
            return original(spec=spec, build_dir=build_dir, build_file=build_file)
    names = [name for name, _ in build.inputs.digests()]
    paths = [*map(build.plan.names.path, names), *build.plan.stamps]
    headers = [path.replace(" ", "\\ ") for path in paths if _is_text(path)]
    (build_dir / "served.o.d").write_text(f"served.o: {' '.join(headers)}\n")
    return build_dir / f"{spec.module_name}.so"


def _is_text(path: str) -> bool:
    """SGLang hashes each listed file at each start, so programs and libraries are left out."""
    with open(path, "rb") as file:
        return not file.read(4).startswith((b"\x7fELF", b"!<ar"))


@SGLANG.wrap(f"{_SGLANG}.cache:compute_build_key")
def _compute_build_key(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> str:
    """Passes over SGLang's own copies once an entry has been revoked."""
    key, marks = str(original(*args, **kwargs)), provisional.revocations(cache)
    return digest(key, marks)[: len(key)] if marks else key
