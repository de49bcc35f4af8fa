"""Machines with a GPU: a real one where there is one, and else a null GPU."""

import functools

import pytest

from tests.conftest import IN_PROCESS


@functools.cache
def real_devices():
    import torch

    return torch.cuda.device_count()


@pytest.fixture
def gpu_machine(machine, null_machine, need, request):
    if real_devices() or "gpu" in request.config.getoption("--require"):
        need("gpu", real_devices())
        return lambda **env: machine(**IN_PROCESS | env)
    return null_machine


@pytest.fixture
def two_gpu_machine(gpu_machine, null_machine):
    return gpu_machine if real_devices() > 1 else null_machine
