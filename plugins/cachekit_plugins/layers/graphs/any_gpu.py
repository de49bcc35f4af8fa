"""One entry for a graph on any GPU of a machine.

torch's key for such a graph is made without the index, which is then appended to it. So torch's own
files stay apart by their GPU, while our key, which leaves the appendix out, is the same for all.
"""

import re
import sys
from collections.abc import Callable, Iterable
from typing import Any

from cachekit_plugins.common import gpu_text

_APPENDIX = re.compile(r"_gpu(\d+)$")
# A kernel is a string, and from torch 2.16 on a decorated function.
_KERNEL = re.compile(r"(?ms)'''.*?'''|\"\"\".*?\"\"\"|^@triton.*?^def .*?(?=^[^\s)])")
# Neither of these is run: the record of tuning at compile time, and a kernel's own benchmark.
_TUNING_RECORD = re.compile(r'\Ar?"""\nCompile-time auto-tuning block:.*?"""', re.DOTALL)
_BENCHMARK = re.compile(r"(?ms)^def get_args\(\):$.*^if __name__ == '__main__':$")
_REMARK = re.compile(r"(?m)^\s*#.*|  # .*")
_CALLEE = re.compile(r"(?<![\w.])(?<!def )([A-Za-z_][\w.]*)\(")
_DEFINED = re.compile(r"def (\w+)\(")
# Generated code that calls only these can move to another GPU: each takes no index, or takes it in
# a form that `gpu_text` rewrites. An operator's arguments are in the key.
_MOVABLE = re.compile(
    r"""
    (torch\.ops\.(?!streams\.|symm_mem\.)|aten\.|inductor_ops\.|extern_kernels\.|math\.|operator\.).+
    | async_compile\.(triton|cpp_pybinding|multi_kernel|size_hint_multi_kernel|wait) | AsyncCompile
    | \w+\.run | cpp_fused\w* | empty_strided(_cuda|_cpu|_cpu_pinned)? | rand_strided
    | reinterpret_tensor | alloc_from_pool | align | assert_\w+ | copy_(if_)?misaligned
    | torch\.cuda\.(_DeviceGuard|set_device|current_device|synchronize) | get_raw_stream | device
    | torch\.(empty|as_strided|sym_\w+|_sym_\w+|Size|tensor|Event)
    | (tl|triton\.language)\.\w+ | triton_helpers\.set_driver_to_gpu
    | (?!torch\.)\w+\.(append|clear|copy_|zero_|fill_|item|size|stride|storage_offset|data_ptr|view)
    | \w*event\w*\.(record|synchronize)
    | int | float | bool | min | max | abs | round | len | list | tuple | zip | slice | fn | globals
    | isinstance | RuntimeError | Runner | print_performance | compiled_module_main
    """,
    re.VERBOSE,
)


def appended(torch_key: str, gpu: int | None) -> str:
    return torch_key if gpu is None else f"{torch_key}_gpu{gpu}"


def gpu_of(torch_key: str) -> int | None:
    found = _APPENDIX.search(torch_key)
    return int(found[1]) if found else None


def for_any(torch_key: str) -> str:
    return _APPENDIX.sub("", torch_key)


def pickled_without(gpu: int, pickler: Any, dumps: Callable[[], bytes]) -> bytes:
    """What torch would hash. The graph is in there as code, and each tensor with its device."""
    device = sys.modules["torch"].device
    pickler.dispatch_table[device] = lambda it: (str, (gpu_text.without_index(str(it), gpu),))
    return dumps().replace(b"(type='cuda', index=%d)" % gpu, b"(type='cuda', index=n)")


def can_be_moved(graphs: Iterable[Any]) -> bool:
    """Whether each place where these compiled graphs hold the index is known."""
    return all(
        not (graph.torchbind_constants or getattr(graph, "_wrap_compiled_regions", False))
        and _is_understood(graph.source_code)
        for graph in graphs
    )


def _is_understood(source: str) -> bool:
    source = _TUNING_RECORD.sub("", source)
    for kernel in (_BENCHMARK.sub("", it) for it in _KERNEL.findall(source)):
        # Any other form in a kernel is text of the user's.
        if len(gpu_text.ANY_INDEX.findall(kernel)) > kernel.count("DeviceProperties(type='cuda'"):
            return False
    wrapper = _REMARK.sub("", _KERNEL.sub("''\n", source))
    callees = set(_CALLEE.findall(wrapper)) - set(_DEFINED.findall(wrapper))
    return all(map(_MOVABLE.fullmatch, callees)) and not re.search(r"device\w*=\d", wrapper)


def condition(gpu: int, *, is_exact: bool) -> str:
    """What a reader must share with a compile that may have asked for the GPU, or for "cuda"."""
    current = int(sys.modules["torch"].cuda.current_device())
    if is_exact:
        return f"GPU {gpu}" + f", with GPU {current} as the current one" * (gpu != current)
    return "the current GPU" if gpu == current else f"another GPU than the current {current}"


def first_unmet(stored: str | None, gpu: int | None) -> str | None:
    if stored is None or gpu is None:
        return None
    is_met = stored in (condition(gpu, is_exact=True), condition(gpu, is_exact=False))
    return None if is_met else f"it was compiled for {stored}, and its compile may have read that"
