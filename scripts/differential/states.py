"""The state that a program runs under, and the ways in which a reader's differs from a writer's."""

import random
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class State:
    """The conditions under which a program runs."""

    calls: tuple[int, ...] = (0,)  # Which of the program's samples it is called with, in order.
    gains: tuple[float, ...] = (1.5,)  # A float argument. Each sample is called with each.
    stretch: float = 1.0  # Scales the sample's own float arguments.
    count: int = 2
    constant: float = 0.25
    grad: bool = False
    keeps_graph: bool = False
    autocast: bool = False
    rank: int | None = None
    dynamic: bool | None = None
    traces: bool = False


_Change = tuple[dict[str, Any], dict[str, Any]]
CHANGES: dict[str, list[_Change]] = {
    "float": [
        ({"dynamic": True}, {"dynamic": True, "gains": (2.5,), "stretch": 0.5}),
        ({"gains": (1.5, 2.0)}, {"gains": (1.5, 3.0)}),
        ({}, {"stretch": 0.5, "gains": (0.5,)}),
    ],
    "integer": [({}, {"count": 3}), ({"dynamic": True}, {"dynamic": True, "count": 5})],
    "sample": [({"dynamic": True}, {"dynamic": True, "calls": (1,)})],
    "constant": [({}, {"constant": 0.75})],
    "grad": [
        ({"grad": False}, {"grad": True}),
        ({"grad": True}, {"grad": False}),
        ({"grad": True}, {"grad": True, "keeps_graph": True}),
    ],
    "autocast": [({}, {"autocast": True}), ({"autocast": True}, {})],
    "rank": [({"rank": 0}, {"rank": 1})],
    "order": [({"calls": (0, 1)}, {"calls": (1, 0)})],
}


def pair(number: int, seed: int) -> tuple[str, State, State]:
    """What differs, the writer's state and the reader's."""
    chance = random.Random(f"{seed} {number}")
    what = list(CHANGES)[number % len(CHANGES)]
    before, after = chance.choice(CHANGES[what])
    both = State(grad=chance.random() < 0.25, traces=chance.random() < 0.5)
    return what, replace(both, **before), replace(both, **after)
