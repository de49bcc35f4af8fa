"""The builds of torch and Triton, and the settings that change what their compilers emit."""

import functools
import hashlib
import os
import sys
from collections.abc import Collection
from typing import Any

from cachekit import digest
from cachekit_plugins.common.switches import live_settings

_CPP_CONFIG = ("cpp.", "aot_inductor.", "test_configs.use_libtorch")
_CPP_VARIABLES = ("TORCHINDUCTOR_DEBUG_COMPILE", "TORCHINDUCTOR_DEBUG_SYMBOL")
# Triton's own list of variables leaves out those that it hashes through a kernel's options.
_TRITON_KNOBS = ("compilation", "language", "runtime", "nvidia", "amd")
_LOCATIONS = ("_PATH", "_DIR")


def set_variables(names: tuple[str, ...]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def torch_facts() -> dict[str, str]:
    import torch
    from torch._inductor.codecache import torch_key

    return {
        "python": f"{sys.implementation.cache_tag}{getattr(sys, 'abiflags', '')}",
        "torch": str(torch.__version__),
        # `torch_key` covers the Python source, but neither libtorch nor the headers.
        "torch_build": digest(
            torch_key(),
            *map(str, (torch.version.git_version, torch.version.cuda, torch.version.hip)),
            str(torch.compiled_with_cxx11_abi()),
        ),
    }


def cpp_build_facts(left_out: Collection[str] = ()) -> dict[str, str]:
    from torch._inductor import config

    # The compiler counts by what it is, and not by where.
    names = {name for name in live_settings(config) if name.startswith(_CPP_CONFIG)}
    names -= {"cpp.cxx", *left_out}
    settings = [f"{name}={getattr(config, name)!r}" for name in sorted(names)]
    return {"cpp_config": digest(*settings), **set_variables(_CPP_VARIABLES)}


def aoti_build_facts() -> dict[str, str]:
    """torch writes its metadata beside the library, and adds to that setting as it compiles."""
    return cpp_build_facts(left_out=("aot_inductor.metadata", "aot_inductor.output_path"))


def triton_facts() -> dict[str, str]:
    import triton
    from triton._C.libtriton import get_cache_invalidating_env_vars
    from triton.runtime.cache import triton_key

    return {
        "triton": triton.__version__,
        "triton_build": digest(triton_key()),
        **get_cache_invalidating_env_vars(),
        **set_variables(_triton_variables()),
    }


@functools.cache
def _triton_variables() -> tuple[str, ...]:
    from triton import knobs

    groups = (getattr(knobs, group) for group in _TRITON_KNOBS)
    declared = {knob.key for group in groups for knob in group.knob_descriptors.values()}
    # These two are read once, when Triton is imported, and so are declared differently.
    declared |= {"TRITON_DEBUG", "TRITON_INSTRUMENTATION_MODE"}
    return tuple(sorted(name for name in declared if not name.endswith(_LOCATIONS)))


def libdevice_facts() -> dict[str, str]:
    """The maths library that Triton links into CUDA kernels, when it is not Triton's own."""
    from torch._inductor.runtime import compile_tasks
    from triton import knobs

    # A compile would choose the path first. Otherwise the key would depend on what ran earlier.
    choose_libdevice: Any = getattr(compile_tasks, "_set_triton_libdevice_path", lambda: None)
    choose_libdevice()
    path = knobs.nvidia.libdevice_path
    return {"libdevice": file_digest(path)} if path else {}


def file_digest(path: str) -> str:
    status = os.stat(path)
    return _file_digest(path, status.st_size, status.st_mtime_ns)


@functools.cache
def _file_digest(path: str, size: int, modified: int) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        while chunk := file.read(1 << 20):
            hasher.update(chunk)
    return hasher.hexdigest()[:40]
