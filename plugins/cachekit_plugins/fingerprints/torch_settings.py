"""The settings of torch's compiler. Each one counts, unless it is known to be harmless."""

import functools
import importlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cachekit import digest
from cachekit_plugins.common.switches import live_settings
from cachekit_plugins.fingerprints.live_objects import ATOMS

_MODULES = {
    "torch._inductor.config": "config",
    "torch._inductor.config_comms": "communication config",
    "torch._functorch.config": "autograd config",
    "torch._dynamo.config": "dynamo",
    "torch.fx.experimental._config": "FX config",
    "torch.compiler.config": "compiler",
}
_NOT_SETTINGS = r"TYPE_CHECKING|_\w*config_ignore\w*"
# These say where things are kept, what is logged, when a cache is asked, or how work is spread.
_HARMLESS = {
    "config": r"""
        trace\.(?!provenance_tracking_level).* | \w+\.cutlass_dir | aot_inductor\.(repro|dump)_.*
        | worker_start_method | compile_threads | (fx_graph|autotune)_(local_|remote_)?cache
        | cpp\.cxx  # A binary has the compiler in its own key.
    """,
    "autograd config": r"""
        enable_(remote_)?autograd_cache | strict_autograd_cache | debug_partitioner
        | \w*memory_budget_pareto\w* | torch_compile_graph_format
    """,
    # Dynamo's settings that are listed here affect only logs, guards or what is traced, and the
    # traced graph is in the key.
    "dynamo": r"""
        log_\w+ | verbose | \w*profiler? | base_dir | debug_dir_root | repro_\w+ | record_\w+
        | pt2_compile_id_prefix | run_gc_after_compile | suppress_errors | error_on_\w+ | disable
        | \w*(recompile|cache_size|cache)_limit\w* | automatic_dynamic_\w+ | \w*guard(s|_\w+|s_\w+)?
        | \w*logg(ing|er)_\w+ | \w*traceable_tensor_subclasses | skipfiles_\w+ | dont_skip_tracing
        | allowed_functions_\w+ | _autograd_backward_strict_mode\w+ | nested_graph_breaks
    """,
    "compiler": r"job_id | pgo_\w+ | force_disable_caches | force_cudagraph_gc",
}
# torch's key has all other settings of these modules.
_KEYED_BY_TORCH = {"fx": ("config",), "aot": ("config", "autograd config")}
# These settings act before Inductor runs, and AOTAutograd changes some temporarily, so an FX
# graph's key leaves them out.
_SPENT_BEFORE_FX = re.compile(
    r"""autograd\ config\ (
        donated_buffer | \w*autograd_cache\w* | \w*recomput\w+ | activation_\w+ | max_dist_from_bw
        | joint_custom_pass | force_non_lazy_backward_lowering
    ) | config\ (pre_grad_custom_pass | custom_partitioner_fn)""",
    re.VERBOSE,
)
_VARIABLES = re.compile(r"(TORCH)?INDUCTOR_\w+|AOTI?_\w+|TORCHDYNAMO_\w+")
_HARMLESS_VARIABLES = re.compile(
    r"""
    TORCHINDUCTOR_(CACHE_DIR|REDIS_\w+|COMPILE_THREADS|\w+_(CACHE|TIMEOUT|DEBUG|LOGGING_FILE))
    | TORCHINDUCTOR_FORCE_DISABLE_CACHES | TORCHDYNAMO_(EXTENDED_\w+|VERBOSE)
    """,
    re.VERBOSE,
)


@functools.cache
def _counted(module_name: str) -> list[str]:
    section = _MODULES[module_name]
    harmless = re.compile(f"{_HARMLESS.get(section, '(?!)')}\n|{_NOT_SETTINGS}", re.VERBOSE)
    declared = live_settings(importlib.import_module(module_name))
    # An alias has its value in the module that it points to.
    own = (name for name, setting in declared.items() if not getattr(setting, "alias", None))
    return sorted(name for name in own if not harmless.fullmatch(name))


def _is_plain(value: object) -> bool:
    kind = type(value)
    if kind in (list, tuple, set, frozenset, dict):
        items: Any = value
        return all(map(_is_plain, items.items() if kind is dict else items))
    return kind in ATOMS or kind.__module__ == "torch"


def _text(value: Any) -> str:
    return repr(sorted(value, key=repr) if type(value) in (set, frozenset) else value)


def facts(kind: str) -> dict[str, str]:
    """The plain values that torch's key for a graph of this kind leaves out."""
    found = {}
    for module_name, section in _MODULES.items():
        names, config = _left_out_by_torch(module_name, kind), sys.modules[module_name]
        values = {name: getattr(config, name) for name in names}
        texts = {name: _text(value) for name, value in values.items() if _is_plain(value)}
        found[f"{section} settings"] = digest(repr(texts))[:16]
        # These are here only so that `explain` can name them.
        defaults = {name: config._config[name].default for name in texts}
        found |= {
            f"{section} {name}": text
            for name, text in texts.items()
            if text != _text(defaults[name])
        }
    return found | _variables()


def _names(module_name: str, kind: str) -> list[str]:
    section = _MODULES[module_name]
    is_spent = _SPENT_BEFORE_FX.fullmatch if kind == "fx" else lambda _: False
    return [name for name in _counted(module_name) if not is_spent(f"{section} {name}")]


@functools.cache
def _left_out_by_torch(module_name: str, kind: str) -> list[str]:
    names, config = _names(module_name, kind), sys.modules[module_name]
    if _MODULES[module_name] not in _KEYED_BY_TORCH[kind]:
        return names
    lists = ("_save_config_ignore", "_cache_config_ignore_prefix")
    ignored = tuple(name for it in lists for name in getattr(config, it, ()))
    return [name for name in names if name.startswith(ignored)]


@functools.cache
def _may_hold_code(module_name: str, kind: str) -> list[str]:
    names, declared = _names(module_name, kind), sys.modules[module_name]._config
    return [name for name in names if not isinstance(declared[name].default, int | float)]


def code(kind: str) -> Iterator[tuple[str, Any]]:
    """The settings that hold more than plain values, such as passes and solvers."""
    for module_name, section in _MODULES.items():
        for name in _may_hold_code(module_name, kind):
            if not _is_plain(value := getattr(sys.modules[module_name], name)):
                yield f"{section} {name}", value


def _variables() -> dict[str, str]:
    """Those of the compiler's own that it reads directly, and not into a setting."""
    names = (name for name in os.environ if _VARIABLES.fullmatch(name))
    return {
        name: digest(os.environ[name])[:16]
        for name in names
        if not _HARMLESS_VARIABLES.fullmatch(name) and name not in _variables_of_settings()
    }


@functools.cache
def _variables_of_settings() -> frozenset[str]:
    sources = (Path(str(sys.modules[name].__file__)).read_bytes() for name in _MODULES)
    return frozenset(map(bytes.decode, re.findall(rb'"([A-Z_0-9]+)"', b"".join(sources))))
