"""Machines with a GPU: a real one where there is one, and else a null GPU."""

import functools

import pytest

from scripts.nullgpu import build, device_log

IN_PROCESS = {"TORCHINDUCTOR_COMPILE_THREADS": 1}


@functools.cache
def real_devices():
    import torch

    return torch.cuda.device_count()


def pytest_collection_modifyitems(items):
    for item in items:
        if {"gpu_machine", "null_machine"} & set(item.fixturenames):
            item.add_marker("gpu")


@pytest.fixture
def null_machine(machine, need):
    """Each has two devices. The test fails if the null GPU refuses a call."""
    logs = []

    def make(*, devices="90,90", **env):
        reason = build.why_unavailable()
        need("null-gpu", reason is None, f", which {reason}")
        new = machine(**IN_PROCESS | build.environment(devices) | env)
        logs.append(new.root / "gpu.log")
        new.env.setdefault("NULLGPU_LOG", str(logs[-1]))
        new.env.pop("CUDA_VISIBLE_DEVICES", None)
        return new

    yield make
    assert [one for log in logs for one in device_log.read(log) if one["event"] == "error"] == []


@pytest.fixture
def gpu_machine(machine, null_machine, need, request):
    if real_devices() or "gpu" in request.config.getoption("--require"):
        need("gpu", real_devices())
        return lambda **env: machine(**IN_PROCESS | env)
    return null_machine


@pytest.fixture
def two_gpu_machine(gpu_machine, null_machine):
    return gpu_machine if real_devices() > 1 else null_machine
