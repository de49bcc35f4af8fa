"""Counts the time that Dynamo takes, for the record of a run."""

from types import ModuleType
from typing import Any

from cachekit import Cache, Layer, Seams, provisional


def _attach(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    def compile_frame(original: Any, *args: Any, **kwargs: Any) -> Any:
        with provisional.phase(cache, "tracing"):
            return original(*args, **kwargs)

    seams.wrap(convert_frame, "_compile", compile_frame)


LAYER = Layer("tracing_time", {"torch._dynamo.convert_frame": _attach})
