"""The facts that each kind of artifact depends on, beyond those in upstream's keys."""

from collections.abc import Callable, Mapping
from typing import Any

from cachekit_plugins.common import switches
from cachekit_plugins.fingerprints import gpu, graph_facts, host, toolchain

Facts = Mapping[str, str]

_NATIVE = (host.platform_facts, host.cpu_facts, toolchain.torch_facts)
_TUNED = (toolchain.torch_facts, gpu.tuning_facts)
_BY_KIND: dict[str, tuple[Callable[[], Facts], ...]] = {
    "host": (host.platform_facts, host.cpu_flags),
    "cpp": (*_NATIVE, toolchain.cpp_build_facts),
    "aoti": (*_NATIVE, toolchain.aoti_build_facts),
    "isa_probe": _NATIVE,
    "triton_module": (host.platform_facts, toolchain.triton_facts),
    "kernel": (
        toolchain.torch_facts,
        toolchain.triton_facts,
        toolchain.libdevice_facts,
        gpu.model_facts,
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
    if kind in ("aot", "fx"):
        facts.update(graph_facts.graph_facts(kind, subject))
    return facts
