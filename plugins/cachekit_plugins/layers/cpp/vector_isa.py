"""Ties a graph's C++ to the CPU and the vector width that it was generated for.

The key has the CPU in it only if the graph looked like CPU work beforehand, and it cannot have the
width, which also depends on the compiler. Source for one width, built for another, computes wrong
results. So both are attached to the finished graph, and checked when it is used.
"""

from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from cachekit import PassThrough, Patches, digest_facts
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints import host

PATCHES = Patches()
_HOST, _ISA = "_cachekit_host", "_cachekit_vector_isa"
_CPP_MARKERS = ("async_compile.cpp", "CppWrapperCodeCache")

_expected: ContextVar[str | None] = ContextVar("cachekit_vector_isa", default=None)


class WrongVectorIsa(OSError, PassThrough):
    """An OSError, since that is what torch turns into a miss while it loads a graph."""


def attach(graph: Any) -> None:
    from torch._inductor.cpu_vec_isa import pick_vec_isa, valid_vec_isa_list

    if hasattr(graph, _HOST) or not any(marker in graph.source_code for marker in _CPP_MARKERS):
        return
    setattr(graph, _HOST, digest_facts(host.cpu_facts()))
    if valid_vec_isa_list.cache_info().currsize:  # Otherwise no generated code has asked for it.
        setattr(graph, _ISA, str(pick_vec_isa()))


def required_host(graphs: Iterable[Any]) -> str:
    return next((str(getattr(graph, _HOST)) for graph in graphs if hasattr(graph, _HOST)), "")


def width_of(graph: Any) -> str | None:
    return getattr(graph, _ISA, None)


def fits_host(required: str) -> bool:
    return not required or required == digest_facts(host.cpu_facts())


def check_before_building() -> None:
    """Raise if the graph being loaded was generated for another width than our compiler's."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    expected = _expected.get()
    if expected is not None and expected != str(pick_vec_isa()):
        raise WrongVectorIsa(
            f"its C++ is for {expected}, and here it is built for {pick_vec_isa()}"
        )


@PATCHES.wrap("torch._inductor.output_code:CompiledFxGraph.after_deserialization")
def _after_deserialization(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes the vector width that the graph's C++ must be built for."""
    with setting(_expected, getattr(self, _ISA, None)):
        return original(self, *args, **kwargs)
