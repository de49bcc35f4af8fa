"""Builds the library for the installed torch, once, and says how to preload it."""

import functools
import hashlib
import importlib.util
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

_SOURCES = Path(__file__).parent / "src"
_BUILDS = Path(__file__).resolve().parents[2] / "build" / "nullgpu"
_LIBRARY = "libcuda.so.1"


def _package(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def _headers() -> list[Path]:
    """Those of the runtime that torch was built for, and then Triton's for the few it lacks."""
    torch, triton = _package("torch"), _package("triton")
    if torch is None or triton is None:
        return []
    return [torch.parent / "nvidia/cu13/include", triton / "backends/nvidia/include"]


def why_unavailable() -> str | None:
    headers = _headers()
    if not headers or not all((folder / "cuda.h").exists() for folder in headers):
        return "needs a torch that is built for CUDA 13, and its Triton"
    return None if shutil.which("gcc") and shutil.which("nm") else "needs gcc and binutils"


def environment(devices: str = "90") -> dict[str, str]:
    """The variables that put a process on a null GPU. `src/nullgpu.h` lists the optional ones."""
    folder = _built()
    return {
        "LD_PRELOAD": str(folder / _LIBRARY),
        "LD_LIBRARY_PATH": str(folder),
        # These two are for the C++ of `cpp_wrapper`.
        "CUDA_HOME": str(folder),
        "CUDA_INC_PATH": str(_headers()[0]),
        "TRITON_LIBCUDA_PATH": str(folder),
        "NULLGPU_DEVICES": devices,
    }


def _vllms_libraries() -> list[Path]:
    vllm = _package("vllm")
    return sorted(vllm.rglob("*.so")) if vllm else []


def _every_function(torch: Path) -> list[str]:
    """All of the driver, and what torch and vLLM take from the runtime, cuBLAS and NVML."""
    libraries = [*torch.glob("lib/*.so"), *_vllms_libraries()]
    listing = ["nm", "--dynamic", "--undefined-only", *map(str, libraries)]
    linked = subprocess.run(listing, capture_output=True, text=True, check=True).stdout
    declared = "".join((folder / "cuda.h").read_text("latin-1") for folder in _headers())
    loaded = (torch / "include/c10/cuda/driver_api.h").read_text()
    return sorted(
        {
            *re.findall(r" U (_*cuda[A-Z]\w+|cublas\w+)", linked),
            *re.findall(r"\bcu[A-Z]\w+", declared),
            *re.findall(r"_\((nvml\w+)", loaded),
        }
    )


@functools.cache
def _built() -> Path:
    torch = _package("torch")
    assert torch is not None
    inputs = [*sorted(_SOURCES.iterdir()), Path(__file__), torch / "version.py"]
    digest = hashlib.sha256(b"".join(bytes(path) + path.read_bytes() for path in inputs))
    digest.update(b"".join(map(bytes, _vllms_libraries())))
    folder = _BUILDS / digest.hexdigest()[:16]
    if not (folder / _LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        links = {"libcuda.so": _LIBRARY, "libnvidia-ml.so.1": _LIBRARY}
        links |= {"include": str(_headers()[-1]), "lib64": "."}
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            # The library comes last, since another process takes it as the sign of a whole build.
            for name, target in links.items():
                Path(scratch, name).symlink_to(target)
                Path(scratch, name).replace(folder / name)
            _compile(Path(scratch), torch).replace(folder / _LIBRARY)
    return folder


def _compile(scratch: Path, torch: Path) -> Path:
    missing, library = scratch / "missing.c", scratch / _LIBRARY
    missing.write_text(
        "int unimplemented(const char *);\n"
        + "".join(
            f'__attribute__((weak)) int {name}(void) {{ return unimplemented("{name}"); }}\n'
            for name in _every_function(torch)
        )
    )
    flags = ["-D_GNU_SOURCE", "-shared", "-fPIC", "-Wall", "-Werror", "-pthread"]
    flags += [f"-Wl,-soname,{_LIBRARY},-Bsymbolic,--version-script,{_SOURCES / 'exports.map'}"]
    flags += [f"-isystem{folder}" for folder in _headers()]
    subprocess.run(["gcc", *flags, *_SOURCES.glob("*.c"), missing, "-o", library], check=True)
    return library
