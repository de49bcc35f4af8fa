"""The opt-in `traces` layer, which skips Dynamo's tracing. Nothing outside this folder uses it."""

import sys
from types import ModuleType

from cachekit import Cache, Kind, Layer, Seams, hookimpl

# Tracing is no compile. The lease and the gate are those of the frame's graph.
_TRACE = Kind("trace", (), None, is_gated=False)


def _attach_dynamo(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    if cache.settings.traces != "off":
        from cachekit_plugins.traces import frame_cache

        frame_cache.attach(cache, convert_frame, seams)


def _attach_autograd(cache: Cache, autograd_cache: ModuleType, seams: Seams) -> None:
    if cache.settings.traces != "off":
        from cachekit_plugins.traces import storing

        storing.attach(cache, seams)


def _attach_compile(cache: Cache, eval_frame: ModuleType, seams: Seams) -> None:
    if cache.settings.traces == "on":
        from cachekit_plugins.traces import deferred_imports

        seams.on_undo(cache.state(deferred_imports.Deferral).end)
        deferred_imports.PATCHES.attach(cache, seams)


@hookimpl
def cachekit_fingerprint(kind: str, subject: object) -> dict[str, str]:
    # Only this layer makes a key for a part of a graph that DDP has split, once it is attached.
    module = sys.modules.get(f"{__name__}.ddp_split")
    is_a_part = kind == "aot" and module is not None and module.is_compiling_a_part()
    return {module.PART_FACT: "yes"} if module and is_a_part else {}


@hookimpl
def cachekit_layers() -> list[Layer]:
    attach = {
        "torch._dynamo.convert_frame": _attach_dynamo,
        "torch._functorch._aot_autograd.autograd_cache": _attach_autograd,
    }
    deferral = {"torch._dynamo.eval_frame": _attach_compile}
    return [
        Layer("traces", attach, needs=("graphs",), group="traces", kinds=[_TRACE]),
        Layer("deferred_imports", deferral, needs=("traces",), group="speedups"),
    ]
