"""Build and load Triton's real driver module, against a libcuda whose functions do nothing."""

import ctypes
import os

import torch  # noqa: F401 - this import is what turns the cache on
from probe import report
from triton.backends.nvidia import driver

ctypes.CDLL(os.path.join(os.environ["TRITON_LIBCUDA_PATH"], "libcuda.so.1"))
modules = [driver.CudaUtils().load_binary.__self__.__name__]
if hasattr(driver, "make_launcher"):  # Up to Triton 3.6, each signature has a module of its own.
    source = driver.make_launcher({}, {0: "*fp32"}, None)
    folders = (driver.library_dirs(), driver.include_dirs, driver.libraries)
    modules.append(driver.compile_module_from_src(source, "__triton_launcher", *folders).__name__)
report(modules=modules)
