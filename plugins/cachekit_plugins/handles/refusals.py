"""What means something only in one process.

Whatever will not pickle is refused anyway. These are listed because they would pickle, or would
pass for plain data, and come back as something that looks alive and is not.
"""

from collections.abc import Callable
from typing import NoReturn

from cachekit import Refused

_PROCESS_BOUND = {
    "a memory pool": ("torch:MemPool", "torch:_MemPool", "torch:_XPUMemPool"),
    "an allocator": (
        "torch:_CUDAAllocator",
        "torch:_cuda_CUDAAllocator",
        "torch:_cuda_CUDAAllocator_AllocatorState",
        "torch:_XPUAllocator",
    ),
    "symmetric memory": ("torch:_SymmetricMemory", "torch:SymmetricMemory"),
    "a stream": ("torch:Stream",),
    "an event": ("torch:Event", "torch:_CudaEventBase", "torch:_XpuEventBase"),
    "a CUDA graph": ("torch:_CUDAGraph",),
    "a process group": ("torch:ProcessGroup", "torch:Backend", "torch:Store"),
    "pending work": (
        "torch:Work",
        "torch:Future",
        "torch:AsyncCollectiveTensor",
        "concurrent:Future",
        "_asyncio:Future",
    ),
    "a socket": ("_socket:socket", "multiprocessing:_ConnectionBase"),
    "an open file": ("_io:FileIO", "_io:TextIOWrapper", "_io:BufferedReader", "_io:BufferedWriter"),
    "a thread or a process": (
        "threading:Thread",
        "subprocess:Popen",
        "multiprocessing:BaseProcess",
    ),
    "a pointer": ("ctypes:c_void_p", "ctypes:CDLL"),
}


def refuse(what: str) -> Callable[[object], NoReturn]:
    def strip(obj: object) -> NoReturn:
        raise Refused(f"{what} ({type(obj).__name__}) means nothing in another process")

    return strip


STRIP = {name: refuse(what) for what, names in _PROCESS_BOUND.items() for name in names}
