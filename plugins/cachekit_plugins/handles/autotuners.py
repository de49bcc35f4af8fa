"""Inductor's `CachingAutotuner`: one kernel with all its compiled configurations.

Locks are not named here. Paths and CUDA handles are plain strings and integers, so they are.
"""

import functools
import importlib
import os
import threading
import types
from typing import Any

from cachekit import Token
from cachekit.provisional import current_signer
from cachekit_plugins.common import folders
from cachekit_plugins.handles import locks, triton_objects

# A launch leaves these behind. `precompile` and the next launch make them again.
_LAUNCH_STATE: dict[str, Any] = {
    "launchers": list,
    "benchmark_failure_reasons": dict,
    "_cached_profiler_kwargs": dict,
    "_cached_launcher": lambda: None,
    "_debug_call": lambda: None,
    "_profiler_ctx": lambda: None,
    "_reload_kernel": lambda: None,
    "compile_id": lambda: None,
    "cuda_kernel_saved": bool,
}


def _strip_autotuner(kernel: Any) -> Token:
    detached = object.__new__(type(kernel))
    vars(detached).update(vars(kernel))
    vars(detached).update({k: blank() for k, blank in _LAUNCH_STATE.items() if k in vars(kernel)})
    # torch's own `__getstate__` knows of handles that are newer than this file. It drops the locks
    # that it knows, too; they go back in, so that one which is shared stays shared.
    fields = {**detached.__getstate__(), **locks.held_by(kernel)}
    fields["filename"] = Token("kernel_source", _source_of(kernel)) if kernel.filename else None
    device = kernel.triton_meta.get("device")
    return Token("autotuner", (type(kernel), device), fields, finish_autotuner)


def _source_of(kernel: Any) -> tuple[str, str | None]:
    try:
        with open(kernel.filename, encoding="utf-8") as file:
            source = file.read()
    except FileNotFoundError:
        source = None
    return os.path.basename(kernel.filename), source


def _write_source(data: tuple[str, str | None]) -> str:
    from torch._inductor.codecache import PyCodeCache

    name, source = data
    return _generated_path(name) if source is None else str(PyCodeCache.write(source)[1])


def _generated_path(file_name: str) -> str:
    from torch._inductor.codecache import get_path

    return str(get_path(os.path.splitext(os.path.basename(file_name))[0], "py")[2])


def _make_autotuner(data: tuple[Any, int | None]) -> object:
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    cls, device = data
    # The class's `__init__` would have done this.
    os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(device or 0))
    return cls.__new__(cls)


def finish_autotuner(kernel: Any) -> None:
    own_locks = locks.held_by(kernel)
    kernel.__setstate__(dict(vars(kernel)))
    vars(kernel).update(own_locks)
    _point_at_this_machine(kernel)
    kernel._reload_kernel = None  # A template has no file, and its writer may not have set this.
    if kernel.filename:
        kernel._reload_kernel = functools.partial(_reload, kernel.filename, kernel.fn.__name__)


def _reload(path: str, name: str) -> object:
    from torch._inductor.codecache import PyCodeCache

    module = PyCodeCache.load_by_key_path(os.path.basename(path).removesuffix(".py"), path)
    return types.SimpleNamespace(fn=triton_objects.jit_function_in(getattr(module, name)))


def repair_bundled(kernel: Any) -> None:
    """Do the same for a kernel that torch has unpickled from a graph entry."""
    function = kernel.fn
    for name, make in _jit_function_locks().items():
        if vars(function).get(name) is None:
            setattr(function, name, make())
    if kernel.filename:
        kernel.filename = _generated_path(kernel.filename)
    _point_at_this_machine(kernel)


def move_to_gpu(kernel: Any, index: int) -> None:
    """A binary is the same on like GPUs. A kernel from `compile_on_one_rank` names none."""
    if kernel.device_props.index is not None:
        kernel.device_props = kernel.device_props._replace(index=index)
    for meta in (kernel.triton_meta, *(result.compile_meta for result in kernel.compile_results)):
        if meta.get("device") is not None:
            meta["device"] = index


@functools.cache
def _jit_function_locks() -> dict[str, Any]:
    """torch stores None for these. A new JIT function shows which fields are locks."""
    jit = importlib.import_module("triton.runtime.jit")
    sample = jit.JITCallable(_sample)
    return {
        name: threading.Lock if type(lock) is locks.LOCK_TYPES[0] else threading.RLock
        for name, lock in locks.held_by(sample).items()
    }


def _sample() -> None:
    """Triton reads this function's source, so it has to be a real one."""


def _point_at_this_machine(kernel: Any) -> None:
    if kernel.filename:
        if "file_name" in vars(kernel.fn) and kernel.fn.fn is None:
            kernel.fn.file_name = kernel.filename
        tuning = getattr(kernel.save_cache_hook, "__self__", None)
        if tuning is not None and getattr(tuning, "local_cache", None):
            backend, old_path = tuning.local_cache
            folder = os.path.dirname(kernel.filename)
            tuning.local_cache = (backend, os.path.join(folder, os.path.basename(old_path)))

    # `__init__` reads these from the environment, and has not run in this process.
    environ = os.environ
    kernel.dump_launch_params = environ.get("TORCHINDUCTOR_DUMP_LAUNCH_PARAMS") == "1"
    kernel.dump_launch_tensors = environ.get("TORCHINDUCTOR_DUMP_LAUNCH_TENSORS") == "1"
    kernel.kernels_to_dump = environ.get("TORCHINDUCTOR_KERNELS_TO_DUMP", "").split(",")
    if "_cache_eligible" in vars(kernel):
        kernel._cache_eligible = not (kernel.dump_launch_params or kernel.dump_launch_tensors)


def _strip_result(result: Any) -> Token:
    # Its `__getstate__` would take the `CompiledKernel` apart before our rule for that sees it.
    return Token("instance", type(result), dict(vars(result)))


def _strip_static_result(result: Any) -> Token:
    kernel = result.kernel
    fields = kernel.__getstate__()
    fields.pop("C_impl", None)
    fields.update({name: None for name in ("module", "function") if name in fields})
    if fields["cubin_raw"] is None:  # Loading a kernel drops its bytes.
        with open(_binary_path(result), "rb") as file:
            fields["cubin_raw"] = file.read()
    stripped = {**vars(result), "kernel": Token("static_launcher", type(kernel), fields)}
    return Token("instance", type(result), stripped, finish_static_result)


def finish_static_result(result: Any) -> None:
    folder, name = os.path.split(_binary_path(result))
    paths = folders.write_kernel_files(folder, current_signer(), {name: result.kernel.cubin_raw})
    result.kernel.cubin_path = paths[name]


def _binary_path(result: Any) -> str:
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir
    from torch._inductor.utils import GPU_KERNEL_BIN_EXTS

    kernel, meta = result.kernel, result.compile_meta
    name = getattr(kernel, "cubin_filename", None)
    name = name or kernel.name + GPU_KERNEL_BIN_EXTS.get(meta.get("device_type"), ".cubin")
    root = triton_cache_dir(meta.get("device") or 0)
    return os.path.join(triton_objects.kernel_folder(kernel.hash, root), name)


STRIP = {
    "torch:CachingAutotuner": _strip_autotuner,
    "torch:TritonCompileResult": _strip_result,
    "torch:StaticTritonCompileResult": _strip_static_result,
}
REHYDRATE = {
    "autotuner": _make_autotuner,
    "kernel_source": _write_source,
    "static_launcher": lambda cls: cls.__new__(cls),
}
