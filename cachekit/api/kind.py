"""What a layer declares about one kind of entry."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass


class Stage(enum.IntEnum):
    """The kind of work that a lease covers. Work may need a later stage, never an earlier one."""

    TRACING = 0
    COMPILING = 1
    CHOOSING = 2  # Several kernels are timed, to pick one.
    TUNING = 3  # The configurations of one kernel are timed.
    BUILDING = 4


@dataclass(frozen=True)
class Kind:
    """`depends_on` names the topics whose facts go into each key, such as `("host", "gpu")`."""

    name: str
    depends_on: Sequence[str]
    stage: Stage | None = Stage.BUILDING  # With None, its work takes no lease.
    may_wait: Callable[[], bool] = lambda: True  # This is asked before a lease is.
    is_gated: bool = True  # This is False where a miss only leads on to other entries.
    is_explained: bool = True  # Each miss is recorded for `cachekit explain`.
    is_for_gpu: bool = False  # `cachekit ls` shows this where the facts name no device.
    is_stored_late: bool = False  # The entry may come long after its lease has ended.
    has_variants: bool = False  # `restore` is offered each, and raises `Refused` for a misfit.
    may_take_hours: bool = False  # Unless `CACHEKIT_WAIT` is set, a waiter outlasts its holder.
