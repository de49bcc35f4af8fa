"""Announces each compile, build and benchmark where it really begins, whichever layers are on.

That is progress for the leases. With `CACHEKIT_REQUIRE_WARM` set, it fails the job.
"""

import sys
from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Miss
from cachekit_plugins.common import switches, torch_names
from cachekit_plugins.common.dynamo_frames import name_of_graph

LAYER = Layer("gate", enforces_gate=True)
_BENCHMARKS = "torch._inductor.runtime.benchmarking:"
_TUNED = ("best_config", "timing", "decision", "multi_kernel")
# Each target has a name for its work, and the kinds of entry that would have spared it.
_WORK = {
    "torch._inductor.cpp_builder:run_compile_cmd": ("a C++ build", "cpp", "aoti", "isa_probe"),
    "torch._inductor.codecache:_worker_task_halide": ("a Halide build", "halide"),
    "triton.runtime.build:_build": ("a C build of Triton's", "triton_module"),
    "triton.runtime.autotuner:Autotuner._bench": ("a kernel's tuning", "triton_autotune"),
    "triton.backends.nvidia.compiler:CUDABackend.add_stages": ("a Triton kernel", "triton"),
    "triton.backends.amd.compiler:HIPBackend.add_stages": ("a Triton kernel", "triton"),
    f"{_BENCHMARKS}Benchmarker.benchmark_cpu": ("a benchmark", *_TUNED),
    f"{_BENCHMARKS}TritonBenchmarker.benchmark_gpu": ("a benchmark", *_TUNED),
    f"{_BENCHMARKS}InductorBenchmarker.benchmark_gpu": ("a benchmark", *_TUNED),
}


def _announce_at(target: str, name: str, *kinds: str) -> None:
    @LAYER.wrap(target)
    def announce(cache: Cache, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Shows a build or a benchmark to the gate and the leases."""
        is_off = switches.tuning_switched_off if kinds == _TUNED else switches.caches_disabled
        cache.gate.begin_work(name, *kinds, otherwise=Miss.SWITCHED_OFF if is_off() else None)
        return original(*args, **kwargs)


for target, work in _WORK.items():
    _announce_at(target, *work)


@LAYER.wrap("torch._inductor.compile_fx:fx_codegen_and_compile")
def _compile_graph(
    cache: Cache, module: ModuleType, original: Any, *args: Any, **kwargs: Any
) -> Any:
    """Shows the compile of a graph to the gate."""
    is_off = switches.caches_disabled() or not module.config.fx_graph_cache
    reason = Miss.UNCACHEABLE if module.V.aot_compilation else Miss.NO_LAYER
    name = name_of_graph(bool(kwargs.get("is_backward")))
    kind = "aot" if sys.modules["torch._functorch.config"].bundled_autograd_cache else "fx"
    cache.gate.begin_work(name, kind, otherwise=Miss.SWITCHED_OFF if is_off else reason)
    return original(*args, **kwargs)


def _is_gated(cache: Cache, _: ModuleType) -> bool:
    return cache.settings.require_warm


@LAYER.wrap(
    "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__",
    *torch_names.COMPILE_ENTRIES,
    when=_is_gated,
)
def _enforce(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets the gate's error reach the job. torch would wrap or swallow it."""
    with cache.gate.enforced():
        return original(*args, **kwargs)


@LAYER.wrap("torch._inductor.async_compile:AsyncCompile.use_process_pool", when=_is_gated)
def _use_process_pool(original: Any, cls: Any) -> bool:
    """Keeps all work in this process, since a worker's error would arrive as text."""
    return False
