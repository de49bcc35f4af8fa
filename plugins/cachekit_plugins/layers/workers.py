"""Sends the parent's settings along with each job for Inductor's compile workers.

Workers get the environment as it was when their pool started, and nothing that was set in Python.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from cachekit import Cache, Layer, StoreError, runtime
from cachekit.seams import Seams
from cachekit.settings import Settings
from cachekit_plugins import switches


class _Job(NamedTuple):
    function: Callable[..., Any]
    settings: Settings
    ambient: switches.Ambient
    outage: str | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        runtime.serve_parent(self.settings, StoreError(self.outage) if self.outage else None)
        reset = switches.from_parent.set(self.ambient)
        try:
            return self.function(*args, **kwargs)
        finally:
            switches.from_parent.reset(reset)


def _job(cache: Cache, function: Callable[..., Any]) -> _Job:
    outage = cache.remote.outage
    return _Job(function, cache.settings, switches.ambient(), str(outage) if outage else None)


def _attach_sidecar_pool(cache: Cache, module: ModuleType, seams: Seams) -> None:
    def submit(original: Any, self: Any, job_fn: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self, _job(cache, job_fn), *args, **kwargs)

    seams.wrap(module.SubprocPool, "submit", submit)


def _attach_process_pool(cache: Cache, module: ModuleType, seams: Seams) -> None:
    def submit(original: Any, self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(self, _job(cache, fn), *args, **kwargs)

    seams.wrap(module.TrackedProcessPoolExecutor, "submit", submit)


LAYER = Layer(
    "workers",
    {
        "torch._inductor.compile_worker.subproc_pool": _attach_sidecar_pool,
        "torch._inductor.compile_worker.tracked_process_pool": _attach_process_pool,
    },
)
