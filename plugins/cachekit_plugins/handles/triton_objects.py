"""Triton's JIT functions and compiled kernels."""

import collections
import importlib
import os
import sys
from typing import Any

from cachekit import Token
from cachekit.provisional import current_signer
from cachekit_plugins.common import folders

# The Python function and what hangs on it. Needed only to compile again, so it is found again by
# importing its source. None in `fn` is torch's own sign for that.
_PYTHON_SIDE = ("fn", "__globals__", "used_global_vals", "launch_metadata", "_repr")
_GENERATED_MODULES = "torch._inductor.runtime.compile_tasks."


def _strip_jit_function(function: Any) -> Token:
    fields = dict(vars(function))
    if function.fn is not None:
        fields["hash"] = function.cache_key
    fields.update({name: None for name in _PYTHON_SIDE if name in fields})
    if "device_caches" in fields:  # Launchers and loaded modules, by device.
        fields.update(device_caches=None, pre_run_hooks=[])
    return Token("jit_function", type(function), fields, finish_jit_function)


def finish_jit_function(function: Any) -> None:
    if "device_caches" in vars(function):
        function.device_caches = collections.defaultdict(function.create_binder)
    live = _defined_here(function)
    if live is not None:
        names = (*_PYTHON_SIDE, "file_name")
        vars(function).update({name: vars(live)[name] for name in names if name in vars(live)})


def _defined_here(function: Any) -> Any:
    """The same hand-written function in this process, if its module can be imported."""
    if not function.__module__ or function.__module__.startswith(_GENERATED_MODULES):
        return None
    try:
        found = importlib.import_module(function.__module__)
        for name in function.__qualname__.split("."):
            found = getattr(found, name)
    except (ImportError, AttributeError):
        return None
    live = jit_function_in(found)
    return live if live is not None and live.cache_key == function.hash else None


def jit_function_in(kernel: Any) -> Any:
    """The JIT function under any number of autotuners and heuristics, or None."""
    jit_type = sys.modules["triton.runtime.jit"].JITFunction
    while kernel is not None and not isinstance(kernel, jit_type):
        kernel = getattr(kernel, "fn", None)
    return kernel


def _strip_compiled_kernel(kernel: Any) -> Token:
    fields = dict(vars(kernel))
    # `_init_handles` makes the loaded module, the function handle and the launcher again.
    fields.update(module=None, function=None, _run=None)
    if libraries := getattr(kernel.metadata, "extern_libs", None):
        portable = [[name, _portable_path(path)] for name, path in libraries]
        fields["metadata"] = kernel.metadata._replace(extern_libs=portable)
    fields["metadata_group"] = folders.read_files(kernel.metadata_group)
    return Token("compiled_kernel", type(kernel), fields, finish_compiled_kernel)


def finish_compiled_kernel(kernel: Any) -> None:
    kernel.metadata_group = folders.write_kernel_group(
        kernel_folder(kernel.hash), current_signer(), kernel.metadata_group
    )


def kernel_folder(kernel_hash: str, root: str | None = None) -> str:
    from triton import knobs
    from triton.runtime.cache import _base32

    return os.path.join(root or knobs.cache.dir, _base32(kernel_hash))


def _triton_root() -> str:
    import triton

    return str(triton.__path__[0])


def _portable_path(path: str) -> Token | str:
    inside = path.startswith(_triton_root() + os.sep)
    return Token("triton_path", os.path.relpath(path, _triton_root())) if inside else path


STRIP = {
    "triton:JITCallable": _strip_jit_function,
    "triton:CompiledKernel": _strip_compiled_kernel,
    # Its own `__setstate__` drops what Inductor has added, such as how the config was found.
    "triton:Config": lambda config: Token("instance", type(config), dict(vars(config))),
}
REHYDRATE = {
    "jit_function": lambda cls: cls.__new__(cls),
    "compiled_kernel": lambda cls: cls.__new__(cls),
    "triton_path": lambda relative: os.path.join(_triton_root(), relative),
}
