"""The facts that a kind of entry can depend on, by the names that it declares."""

import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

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
    # The constant fact keeps these keys apart from those of releases that did not check for
    # patches.
    return lambda: {"patches": "looked for", **of().facts}


@functools.cache
def _torch_version() -> Facts:
    """It is the same whether or not torch has been imported."""
    torch = next(iter(importlib.metadata.distributions(name="torch")), None)
    return {"torch": torch.version} if torch else {}


_TOPICS: dict[str, tuple[Callable[[], Facts], ...]] = {
    "host": (host.platform_facts, host.cpu_flags, _torch_version),
    "platform": (host.platform_facts,),
    "cpu": (host.platform_facts, host.cpu_facts),
    "cpu_speed": (host.cpu_timing_facts,),
    "gpu": (gpu.tuning_facts,),
    "all_gpus": (gpu.model_facts,),
    "torch": (toolchain.torch_facts,),
    "triton": (toolchain.triton_facts,),
    "libdevice": (toolchain.libdevice_facts,),
    "c_compiler": (_c_toolchain,),
    "cpp_build": (toolchain.cpp_build_facts, _cpp_toolchain),
    "aoti_build": (toolchain.aoti_build_facts, _cpp_toolchain),
    "triton_patches": (_patches(builds.of_triton),),
    "kernel_patches": (_patches(builds.of_inductor_kernels),),
}


def facts_of(topic: str, subject: Any) -> Facts | None:
    if topic == "torch_headers":
        return {"torch's headers": headers.included_by(subject)} if subject else {}
    if topic in ("aot_graph", "fx_graph"):
        return graph_facts.graph_facts(topic.removesuffix("_graph"), subject)
    if topic not in _TOPICS:
        return None
    return {name: value for source in _TOPICS[topic] for name, value in source().items()}
