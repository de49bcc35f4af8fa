"""Lets the error of `CACHEKIT_REQUIRE_WARM` reach the job, which torch would wrap or swallow."""

from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams, provisional


def _raising(cache: Cache) -> Any:
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        failures = provisional.gate_failures(cache)
        before = len(failures)
        try:
            return original(*args, **kwargs)
        finally:
            if failures[before:]:
                raise provisional.NotWarm(failures[before]) from None

    return call


def _attach_dynamo(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    if cache.settings.require_warm:
        seams.wrap(convert_frame.CatchErrorsWrapper, "__call__", _raising(cache))


def _attach_inductor(cache: Cache, compile_fx: ModuleType, seams: Seams) -> None:
    # A backward, and a graph that does not come from Dynamo, enter here.
    for name in ("compile_fx", "_compile_fx_inner") if cache.settings.require_warm else ():
        seams.wrap(compile_fx, name, _raising(cache))


def _attach_workers(cache: Cache, async_compile: ModuleType, seams: Seams) -> None:
    # A worker's error would arrive as text, and a warm job has nothing for workers to do.
    if cache.settings.require_warm:
        seams.wrap(async_compile.AsyncCompile, "use_process_pool", lambda original, cls: False)


LAYER = Layer(
    "gate",
    {
        "torch._dynamo.convert_frame": _attach_dynamo,
        "torch._inductor.compile_fx": _attach_inductor,
        "torch._inductor.async_compile": _attach_workers,
    },
)
