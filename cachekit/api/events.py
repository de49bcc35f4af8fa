"""What the cache reports to plugins."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Event:
    """`type` is "hit", "miss", "bypass", "upload", "skip" (an upload left out) or "fault"."""

    type: str
    kind: str = ""
    key: str = ""
    name: str = ""
    reason: str = ""
    detail: str = ""
    size: int = 0
