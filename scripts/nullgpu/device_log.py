"""Reads a null GPU's log. A `Machine` has a copy of this file beside its programs."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

Event = dict[str, str]
WORK = ("launch", "builtin", "gemm", "replay")


def path() -> Path | None:
    """None on a real GPU."""
    return Path(os.environ["NULLGPU_LOG"]) if "NULLGPU_LOG" in os.environ else None


def read(log: Path) -> list[Event]:
    lines = log.read_text().splitlines() if log.exists() else []
    return [dict(field.split("=", 1) for field in line.split("\t")) for line in lines]


def work_in(events: Iterable[Event], tensors: Mapping[str, Any]) -> list[Event]:
    """What was launched, in a form that is the same on any machine.

    An address inside one of `tensors` goes by its name, and the others by their order in a launch.
    """
    spans = {
        name: range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        for name, storage in ((name, tensor.untyped_storage()) for name, tensor in tensors.items())
    }

    def portable(argument: str, unnamed: dict[int, int]) -> str:
        if not argument.startswith("0x"):
            return argument
        address = int(argument, 16)
        for name, span in spans.items():
            if address in span:
                return f"{name}+{address - span.start}"
        return f"buffer {unnamed.setdefault(address, len(unnamed))}"

    work = [dict(event) for event in events if event["event"] in WORK]
    for event in work:
        del event["pid"]
        unnamed: dict[int, int] = {}
        if "arguments" in event:
            event["arguments"] = ",".join(portable(a, unnamed) for a in event["arguments"].split())
    return work
