"""Real Inductor kernels with real cubins, and what a test can ask about one."""

import hashlib
import threading
from pathlib import Path

from torch._inductor.codecache import PyCodeCache

SOURCE = """
import triton
import triton.language as tl
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

triton_helpers.set_driver_to_gpu()

@triton_heuristics.pointwise(
    size_hints={{'x': 1048576}},
    filename=__file__,
    triton_meta={{
        'signature': {{'in_ptr0': '*fp32', 'out_ptr0': '*fp32', 'xnumel': 'i32',
            'XBLOCK': 'constexpr'}},
        'device': DeviceProperties(type='cuda', index=0, multi_processor_count=132, cc=90,
            major=9, regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048,
            warp_size=32),
        'constants': {{}},
        'configs': [{{(0,): [['tt.divisibility', 16]], (1,): [['tt.divisibility', 16]]}}],
    }},
    inductor_meta={{'grid_type': 'Grid1D', 'kernel_name': 'scale', 'mutated_arg_names': [],
        'backend_hash': 'sm90', 'autotune_local_cache': True, 'autotune_pointwise': True}},
    min_elem_per_thread=0,
)
@triton.jit
def scale(in_ptr0, out_ptr0, xnumel, XBLOCK: tl.constexpr):
    xindex = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    xmask = xindex < xnumel
    tl.store(out_ptr0 + xindex, tl.load(in_ptr0 + xindex, xmask) * {factor}, xmask)
"""
LOCK_TYPES = (type(threading.Lock()), type(threading.RLock()))


def compiled(factor):
    kernel = PyCodeCache.load(SOURCE.format(factor=factor)).scale
    kernel.precompile(warm_cache_only=True)
    return kernel


def binary(result):
    kernel = result.kernel
    return kernel.asm["cubin"] if hasattr(kernel, "asm") else Path(kernel.cubin_path).read_bytes()


def works(lock):
    """Unlocked, and really a lock: while it is held here, another thread cannot take it."""
    if not isinstance(lock, LOCK_TYPES) or not lock.acquire(blocking=False):
        return False
    taken = []
    other = threading.Thread(target=lambda: taken.append(lock.acquire(blocking=False)))
    other.start()
    other.join()
    lock.release()
    return taken == [False]


def describe(kernel):
    results = kernel.compile_results
    paths = [kernel.filename, getattr(kernel.fn, "file_name", kernel.filename)]
    paths.append(kernel.save_cache_hook.__self__.local_cache[1])
    for result in results:
        group = getattr(result.kernel, "metadata_group", None)
        paths += group.values() if group else [result.kernel.cubin_path]
    return {
        "cache_key": kernel.fn.cache_key,
        "cubins": [hashlib.sha256(binary(result)).hexdigest() for result in results],
        "is_elf": all(binary(result)[:4] == b"\x7fELF" for result in results),
        "static": kernel.is_statically_launchable(),
        "locks_work": works(kernel.lock) and works(kernel.fn._hash_lock),
        "devices": sorted(
            {kernel.device_props.index, kernel.triton_meta["device"]}
            | {result.compile_meta["device"] for result in results}
        ),
        "blocks": [result.config.kwargs["XBLOCK"] for result in results],
        "paths": paths,
    }
