"""Gives the null GPU's driver what a real one would refuse, and reports each answer."""

import ctypes
import os

import gpu_kernels
import torch
from probe import report

driver = ctypes.CDLL("libcuda.so.1")
x = torch.zeros(1 << 16, device="cuda", dtype=torch.half)
kernel = gpu_kernels.gram[(1,)](x, x, 4096, WIDTH=16, TILE=32)
cubin, name = kernel.asm["cubin"], kernel.name.encode()
threads = 32 * kernel.metadata.num_warps


def answer(status):
    text = ctypes.c_char_p()
    driver.cuGetErrorString(status, ctypes.byref(text))
    return text.value.decode() if status else "accepted"


def launch(function=kernel.function, block=threads, shared=0, address=x.data_ptr()):  # noqa: B008
    values = [ctypes.c_uint64(address), *(ctypes.c_uint64(0) for _ in range(8))]
    arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    sizes = (1, 1, 1, block, 1, 1, shared)
    return answer(driver.cuLaunchKernel(ctypes.c_void_p(function), *sizes, None, arguments, None))


def load(image):
    return answer(driver.cuModuleLoadData(ctypes.byref(ctypes.c_void_p()), image))


def in_a_fork():
    if (child := os.fork()) == 0:
        os._exit(driver.cuInit(0))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


with open("cut.cubin", "wb") as file:
    file.write(cubin[: len(cubin) // 2])
handle = ctypes.byref(ctypes.c_void_p())
answers = {
    "a launch": launch(),
    "a cubin": load(cubin),
    "no cubin": load(b"\0" * 64),
    "half a cubin": answer(driver.cuModuleLoad(handle, b"cut.cubin")),
    "no such kernel": answer(
        driver.cuModuleGetFunction(handle, ctypes.c_void_p(kernel.module), b"f")
    ),
    "a foreign handle": launch(function=0xDEAD),
    "another block": launch(block=threads * 2),
    "much shared memory": launch(shared=1 << 20),
    "another device's memory": launch(address=torch.zeros(1, device="cuda:1").data_ptr()),
    "an unimplemented call": answer(driver.cuMemCreate()),
}
with torch.cuda.device(1):
    answers |= {"on another device": launch(), "another architecture": load(cubin)}
report(answers=answers, fork=in_a_fork(), name=torch.cuda.get_device_name())
