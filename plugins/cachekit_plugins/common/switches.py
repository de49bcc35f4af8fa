"""The settings of torch and Triton that make a layer bypass the cache, or that belong in any key.

Modules are looked up and never imported: a program that uses only Triton stays free of torch.
"""

import os
import sys
from contextvars import ContextVar
from typing import Any, NamedTuple


class Switches(NamedTuple):
    """torch's cache key tag, and whether its caches are disabled."""

    tag: str
    disabled: bool


# A compile worker does not see what its parent set in Python, so each job brings it along.
from_parent: ContextVar[Switches | None] = ContextVar("cachekit_switches", default=None)


def current() -> Switches:
    if inherited := from_parent.get():
        return inherited
    config = sys.modules.get("torch.compiler.config")
    if config is None:
        names = ("TORCH_COMPILE_FORCE_DISABLE_CACHES", "TORCHINDUCTOR_FORCE_DISABLE_CACHES")
        disabled = any(os.environ.get(name) == "1" for name in names)
        return Switches(os.environ.get("TORCH_COMPILE_CACHE_KEY_TAG", ""), disabled)
    return Switches(str(config.cache_key_tag), bool(config.force_disable_caches))


def caches_disabled() -> bool:
    return current().disabled


def tuning_switched_off() -> bool:
    config = sys.modules.get("torch._inductor.config")
    if config is None:
        return caches_disabled() or os.environ.get("TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE") == "0"
    return caches_disabled() or config.autotune_remote_cache is False


def triton_redirected() -> bool:
    """Whether the user has asked Triton to really compile, or to keep its files elsewhere."""
    knobs: Any = sys.modules["triton.knobs"]
    stock_manager = sys.modules["triton.runtime.cache"].FileCacheManager
    return bool(
        knobs.compilation.always_compile
        or knobs.compilation.override
        or knobs.compilation.dump_ir
        or knobs.runtime.interpret
        or knobs.cache.manager_class not in (None, stock_manager)
    )


def torch_is_freezing() -> bool:
    """Whether `torch.compiler.precompile` is recording or replaying kernels, and must see each."""
    runtime_cache = sys.modules.get("torch.compiler._runtime_cache")
    no_compile = sys.modules.get("torch.compiler._no_compile")
    return bool(
        (runtime_cache and (runtime_cache.capturing() or runtime_cache.has_frozen_cpp_kernels()))
        or (no_compile and no_compile.is_compilation_forbidden())
    )


def live_settings(config: Any) -> dict[str, Any]:
    """A torch config's declarations, without the deprecated ones, which warn when they are read."""
    return {
        name: declared
        for name, declared in config._config.items()
        if not getattr(declared, "deprecated", False)
    }
