"""Runs the workload, and adds how much of it is cachekit's own code and what that calls."""

import signal
import sys
import time
from types import FrameType
from typing import Any

import workload  # type: ignore[import-not-found]

_SAMPLE_SECONDS = 0.002
_OURS = ("cachekit", "cachekit_plugins")
_THEIRS = ("torch", "transformers", "torchvision", "triton", "workload")
own = {"own_seconds": 0.0, "own_calls_in_later_steps": 0}
last_sample = 0.0


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def sample(_: int, frame: FrameType | None) -> None:
    global last_sample
    # What runs inside an import is the imported package's, whoever watches that import.
    while frame and package_of(frame) not in (*_OURS, *_THEIRS):
        if frame.f_code.co_name == "exec_module":
            name = str(getattr(frame.f_locals.get("module"), "__name__", ""))
            if name.partition(".")[0] in _THEIRS:
                break
        frame = frame.f_back
    now = time.perf_counter()
    if frame and package_of(frame) in _OURS:
        own["own_seconds"] += now - last_sample
    last_sample = now


def count(frame: FrameType, event: str, _: object) -> None:
    own["own_calls_in_later_steps"] += event == "call" and package_of(frame) in _OURS


def main() -> None:
    global last_sample
    step, report = workload.step, workload.report
    steps: list[tuple[Any, ...]] = []

    def noted_step(*arguments: Any) -> Any:
        steps.append(arguments)
        return step(*arguments)

    def report_more(**findings: Any) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        sys.setprofile(count)
        for _ in range(3):
            step(*steps[0])
        sys.setprofile(None)
        report(**findings, **own)

    workload.step, workload.report = noted_step, report_more
    signal.signal(signal.SIGALRM, sample)
    last_sample = time.perf_counter()
    signal.setitimer(signal.ITIMER_REAL, _SAMPLE_SECONDS, _SAMPLE_SECONDS)
    workload.main()


if __name__ == "__main__":
    main()
