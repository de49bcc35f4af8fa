"""The facts that each kind of artifact depends on, beyond those in upstream's keys."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from cachekit_plugins.common import switches
from cachekit_plugins.fingerprints import (
    builds,
    compilers,
    gpu,
    graph_facts,
    headers,
    host,
    toolchain,
)

Facts = Mapping[str, str]


def cpp_compiler() -> str:
    """The command that Inductor would build with."""
    setting = sys.modules["torch._inductor.config"].cpp.cxx
    commands = list(filter(None, setting if isinstance(setting, list | tuple) else [setting]))
    return str(next(filter(compilers.is_installed, commands), "".join(commands[-1:])))


def _cpp_toolchain() -> Facts:
    return compilers.facts(cpp_compiler()) | builds.of_cpp().facts


def _c_toolchain() -> Facts:
    """Triton's modules are glue, so which plain compiler has built one does not count."""
    facts = compilers.facts(os.environ.get("CC") or "gcc")
    plain = (compilers.GCC, compilers.CLANG)
    return {name: value for name, value in facts.items() if value not in plain}


def _patches(of: Callable[[], builds.Patches]) -> Callable[[], Facts]:
    # The first fact sets a key apart from those of the releases that did not look for patches.
    return lambda: {"patches": "looked for", **of().facts}


_NATIVE = (host.platform_facts, host.cpu_facts, toolchain.torch_facts)
_TUNED = (toolchain.torch_facts, gpu.tuning_facts)
_BY_KIND: dict[str, tuple[Callable[[], Facts], ...]] = {
    "host": (host.platform_facts, host.cpu_flags),
    "cpp": (*_NATIVE, toolchain.cpp_build_facts, _cpp_toolchain),
    "aoti": (*_NATIVE, toolchain.aoti_build_facts, _cpp_toolchain),
    "isa_probe": _NATIVE,
    "triton": (_patches(builds.of_triton),),
    "triton_module": (host.platform_facts, toolchain.triton_facts, _c_toolchain),
    "kernel": (
        toolchain.torch_facts,
        toolchain.triton_facts,
        toolchain.libdevice_facts,
        gpu.model_facts,
        _patches(builds.of_inductor_kernels),
    ),
    # Compile workers read these, and cannot ask for the current device.
    "best_config": (toolchain.torch_facts, gpu.model_facts),
    "timing": (*_TUNED, host.cpu_timing_facts),
    "decision": (*_TUNED, host.cpu_timing_facts),
    "multi_kernel": _TUNED,
    "triton_autotune": (toolchain.triton_facts, gpu.tuning_facts),
    "pgo": _TUNED,
}


def facts_for(kind: str, subject: Any) -> Facts:
    facts = {"cache_key_tag": tag} if (tag := switches.ambient().tag) else {}
    for source in _BY_KIND.get(kind, ()):
        facts.update(source())
    if kind in ("cpp", "aoti") and subject:
        facts["torch's headers"] = headers.included_by(subject)
    if kind in ("aot", "fx"):
        facts.update(graph_facts.graph_facts(kind, subject))
    return facts
