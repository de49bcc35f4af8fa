"""Machines for `jit_job.py`: a null GPU with a real toolkit, and packages of their own."""

import importlib.util
import os
import shutil
from pathlib import Path

from scripts.machines import Machine, Run
from scripts.nullgpu import build, device_log

# Each job has the packages whose headers or sources it builds with.
PACKAGES = {
    "bare_extension": ("torch",),
    "extension": ("torch",),
    "cpu_adam": ("torch", "deepspeed"),
    "tvm_ffi": ("tvm_ffi",),
    "flashinfer": ("flashinfer", "tvm_ffi"),
    "sglang": ("sglang", "tvm_ffi"),
    "deep_gemm": ("deep_gemm",),
    "vllm_deep_gemm": ("vllm",),
    "tilelang": ("tilelang", "tvm_ffi"),
    "helion": ("helion",),
    "helion_search": ("helion",),
    "flashinfer_tuner": ("flashinfer", "tvm_ffi"),
}
_OFFLINE = ("FLASHINFER_NO_DOWNLOAD", "HF_HUB_OFFLINE", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS")


def toolkit() -> Path | None:
    folder = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    return folder.resolve() if (folder / "bin" / "nvcc").exists() else None


def equip(machine: Machine, devices: str = "90") -> Machine:
    null = build.environment(devices)
    machine.env |= {
        **null,
        **dict.fromkeys(_OFFLINE, "1"),
        "CUDA_HOME": str(toolkit()),
        "LIBRARY_PATH": null["CUDA_HOME"],  # FlashInfer links with the driver.
        "NULLGPU_LOG": str(machine.root / "gpu.log"),
        "TVM_FFI_CUDA_ARCH_LIST": f"{int(devices) / 10}",
        "DS_ACCELERATOR": "cpu",
    }
    machine.copy_in(Path(__file__).with_name("jit_job.py"))
    return machine


def install_elsewhere(machine: Machine, job: str) -> None:
    """Give it its own copies of the toolkit and of the job's packages."""
    site = machine.root / "site-packages"
    for name in PACKAGES[job]:
        spec = importlib.util.find_spec(name)
        assert spec and spec.origin
        _copy(source := Path(spec.origin).parent, site / name)
        # A package finds its libraries and its list of files beside itself.
        for other in source.parent.iterdir():
            is_needed = other.name in ("nvidia", "z3") or other.suffix in (".dist-info", ".libs")
            if is_needed and not (site / other.name).exists():
                (site / other.name).symlink_to(other)
    _copy(Path(machine.env["CUDA_HOME"]), machine.root / "cuda")
    paths = filter(None, [str(site), machine.env.get("PYTHONPATH")])
    machine.env |= {"PYTHONPATH": os.pathsep.join(paths), "CUDA_HOME": str(machine.root / "cuda")}


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    is_same_disk = source.stat().st_dev == target.parent.stat().st_dev
    copy = os.link if is_same_disk else shutil.copy2
    shutil.copytree(source, target, symlinks=True, copy_function=copy)


def builds(run: Run) -> list[str]:
    """nvcc shows up by its runs of the host's compiler. The rest only ask for a version."""
    return [it for it in run.compiler_runs if {"-o", "-E", "-M"} & set(it.split())]


def launches(machine: Machine) -> list[device_log.Event]:
    """Those of the kernels that have been built, and whatever the null GPU has refused."""
    events = device_log.read(machine.root / "gpu.log")
    refused = [event for event in events if event["event"] == "error"]
    return [*refused, *(event for event in device_log.work_in(events, {}) if "name" in event)]
