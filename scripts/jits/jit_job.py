"""Runs on a `Machine`: builds one kernel with the JIT that is named, and launches it.

Each job imports and prepares first, and returns the part that is timed.
"""

import ctypes
import importlib
import os
import resource
import sys
from collections.abc import Callable
from typing import Any

import probe  # type: ignore[import-not-found]
import torch

Job = Callable[[], Any]
KERNEL = "__global__ void add(float *x) { x[threadIdx.x] += 3; }\n"


def bare_extension() -> Job:
    from torch.utils.cpp_extension import load_inline

    x = torch.ones(32, device="cuda")

    def run() -> Any:
        source = KERNEL + 'extern "C" int run(float *x) { add<<<1, 32>>>(x); return 3; }'
        path = load_inline("bare", "", source, is_python_module=False, no_implicit_headers=True)
        return ctypes.CDLL(path).run(ctypes.c_void_p(x.data_ptr()))

    return run


def extension() -> Job:
    from torch.utils.cpp_extension import load_inline

    x, signature = torch.ones(32, device="cuda"), "int run(torch::Tensor x)"
    source = f"{KERNEL}{signature} {{ add<<<1, 32>>>(x.data_ptr<float>()); return x.numel(); }}"
    return lambda: load_inline("whole", f"{signature};", source, functions="run").run(x)


def cpu_adam() -> Job:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    def train(optimizer_class: Any) -> torch.Tensor:
        weight = torch.nn.Parameter(torch.linspace(-1, 1, 1000))
        optimizer = optimizer_class([weight], lr=0.1, weight_decay=0.01)
        for _ in range(5):
            weight.grad = weight.detach().cos()
            optimizer.step()
        return weight.detach()

    expected = train(torch.optim.AdamW)  # The first optimizer imports Dynamo.

    def run() -> Any:
        torch.testing.assert_close(weight := train(DeepSpeedCPUAdam), expected)
        return weight.sum().item()

    return run


def tvm_ffi() -> Job:
    from tvm_ffi.cpp import load_inline

    x = torch.ones(32, device="cuda")
    body = "add<<<1, 32>>>((float *)x.data_ptr()); return x.size(0);"
    source = f"{KERNEL}int run(tvm::ffi::TensorView x) {{ {body} }}"
    return lambda: load_inline("add", cuda_sources=source, functions="run").run(x)


def flashinfer() -> Job:
    from flashinfer import packbits

    bits = torch.ones(80, dtype=torch.bool, device="cuda")
    return lambda: len(packbits(bits))


def sglang() -> Job:
    from sglang.kernels.ops.elementwise.add_constant import add_constant

    x = torch.ones(32, dtype=torch.int32, device="cuda")
    return lambda: len(add_constant(x, 3))


def deep_gemm(package: str = "deep_gemm") -> Job:
    gemm = importlib.import_module(package).fp8_gemm_nt
    a, b = (torch.empty(256, 128, dtype=torch.float8_e4m3fn, device="cuda") for _ in range(2))
    a_scales, b_scales = (torch.ones(1, rows, device="cuda").t() for rows in (256, 2))
    product = torch.empty(256, 256, dtype=torch.bfloat16, device="cuda")
    return lambda: gemm((a, a_scales), (b, b_scales), product)


def vllm_deep_gemm() -> Job:
    return deep_gemm("vllm.third_party.deep_gemm")


def tilelang() -> Job:
    import tilelang.language as T

    @T.prim_func  # type: ignore[untyped-decorator]
    def add(x: T.Tensor((512,), "float32")) -> None:  # type: ignore[valid-type]
        with T.Kernel(4, threads=128) as block:
            for lane in T.Parallel(128):
                x[block * 128 + lane] += 3

    x, backend = torch.ones(512, device="cuda"), os.environ.get("JOB_BACKEND") or None
    build = sys.modules["tilelang"].compile
    return lambda: build(add, target="cuda", execution_backend=backend)(x)


def helion(**search: Any) -> Job:
    global hl  # A Helion kernel may have no closure.
    import helion
    import helion.language as hl

    sizes = os.environ.get("JOB_BLOCKS", "32 64 128 256 512 1024").split()
    search = search or {"configs": [helion.Config(block_sizes=[int(size)]) for size in sizes]}

    # The null GPU computes nothing, so the results of the configurations cannot be compared.
    @helion.kernel(**search, autotune_accuracy_check=False)  # type: ignore[untyped-decorator]
    def add(x: torch.Tensor) -> torch.Tensor:
        result = torch.empty_like(x)
        for tile in hl.tile(x.size(0)):
            result[tile] = x[tile] + 3
        return result

    x = torch.ones(4096, device="cuda")

    def run() -> Any:
        add(x)
        return add.bind((x,))._config.block_sizes

    return run


def helion_search() -> Job:
    return helion(autotune_effort="quick", autotune_random_seed=0)


def flashinfer_tuner() -> Job:
    from flashinfer import autotuner

    timed = []

    class Runner(autotuner.TunableRunner):  # type: ignore[misc]
        """Each of its tactics launches another of torch's kernels."""

        def get_valid_tactics(self, inputs: Any, profile: Any) -> list[int]:
            return list(range(4))

        def forward(self, inputs: Any, tactic: int = -1, **_: Any) -> Any:
            timed.append(tactic)
            return (torch.sin, torch.cos, torch.exp, torch.tanh)[tactic](inputs[0])

    def bucket(size: int) -> int:
        return 8 if size <= 8 else 64

    sizes = autotuner.DynamicTensorSpec((0,), (0,), (8, 64), bucket)
    config = autotuner.TuningConfig(dynamic_tensor_specs=(sizes,))
    tuner, runners = autotuner.AutoTuner.get(), [Runner()]
    tuner.stream_delay_micro_secs = 0  # The kernel for that needs the headers of cuBLAS.
    inputs = [[torch.ones(rows, 32, device="cuda")] for rows in (8, 64)]

    def run() -> Any:
        with getattr(sys.modules["flashinfer"], os.environ.get("JOB_CONTEXT", "autotune"))():
            tuner.choose_one("job", runners, config, inputs[1])
        winners = [tuner.choose_one("job", runners, config, it)[1] for it in inputs]
        return {"winners": winners, "has_timed": bool(timed)}

    return run


def _cpu_seconds() -> float:
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


if __name__ == "__main__":
    job = globals()[sys.argv[1]]()
    before = _cpu_seconds()
    answer = job()
    probe.report(answer=answer, cpu_seconds=_cpu_seconds() - before)
