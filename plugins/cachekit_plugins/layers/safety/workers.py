"""Sends the parent's settings along with each job for Inductor's compile workers.

Workers get the environment as it was when their pool started, and nothing that was set in Python.
A kernel that another process is building goes to the back of the queue, so that a fleet shares
the work.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from cachekit import Cache, Layer, LeaseBusy
from cachekit.provisional import WorkerContext
from cachekit_plugins.common import switches
from cachekit_plugins.common.context import setting

LAYER = Layer("workers")


class _Job(NamedTuple):
    """A function for a compile worker, with all that it needs from the parent."""

    function: Callable[..., Any]
    context: WorkerContext
    parents_switches: switches.Switches
    blocking: bool

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            activated = self.context.activate(blocking=self.blocking)
            with activated, setting(switches.from_parent, self.parents_switches):
                return self.function(*args, **kwargs)
        except LeaseBusy as busy:
            return busy


def _submit(
    cache: Cache, submit: Callable[[_Job], "Future[Any]"], function: Callable[..., Any]
) -> "Future[Any]":
    builds_a_kernel = getattr(function, "__name__", "") == "_worker_compile_triton"
    job = _Job(function, WorkerContext.of(cache), switches.current(), blocking=not builds_a_kernel)
    if job.blocking:
        return submit(job)
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def submit_again() -> None:
        job.context.budget.start(cache.settings.wait)
        try:
            submit(job._replace(blocking=True)).add_done_callback(pass_on)
        except Exception as error:  # noqa: BLE001 - whoever waits for the kernel raises it
            outcome.set_exception(error)

    def pass_on(attempt: "Future[Any]") -> None:
        try:
            result = attempt.result()
        except BaseException as error:  # noqa: BLE001 - as above
            outcome.set_exception(error)
            return
        if isinstance(result, LeaseBusy):
            # The pool calls this with its lock held.
            threading.Thread(target=submit_again, daemon=True).start()
        else:
            outcome.set_result(result)

    submit(job).add_done_callback(pass_on)
    return outcome


@LAYER.wrap("torch._inductor.compile_worker.subproc_pool:SubprocPool.submit")
def _to_sidecar(
    cache: Cache, original: Any, self: Any, job_fn: Any, *args: Any, **kwargs: Any
) -> Any:
    """Sends the parent's settings along with a job."""
    return _submit(cache, lambda job: original(self, job, *args, **kwargs), job_fn)


@LAYER.wrap("torch._inductor.compile_worker.tracked_process_pool:TrackedProcessPoolExecutor.submit")
def _to_pool(cache: Cache, original: Any, self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Sends the parent's settings along with a job."""
    function = fn.func if isinstance(fn, functools.partial) else fn
    if getattr(function, "__qualname__", "") == "SubprocMain.do_job":
        return original(self, fn, *args, **kwargs)  # The sidecar passes on a job of ours.
    return _submit(cache, lambda job: original(self, job, *args, **kwargs), fn)
