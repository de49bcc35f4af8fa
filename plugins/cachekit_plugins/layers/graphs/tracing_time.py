"""Counts the time that Dynamo takes, for the record of a run."""

from typing import Any

from cachekit import Cache, Layer, provisional

LAYER = Layer("tracing_time")


@LAYER.wrap("torch._dynamo.convert_frame:_compile")
def _compile_frame(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Times Dynamo's work on a frame."""
    with provisional.reporter(cache).run.phases.of("tracing"):
        return original(*args, **kwargs)
