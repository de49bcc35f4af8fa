"""Why a frame is not stored. Users see these names in `stats()` and in the line at exit."""

from enum import Enum

from cachekit import Cache, Event, Refused


class BypassReason(str, Enum):
    """Why a frame's trace is not stored."""

    SWITCHED_OFF = "switched_off"
    OTHER_BACKEND = "other_backend"
    DISTRIBUTED = "distributed"
    CUDA_GRAPHS = "cuda_graphs"
    SPECIAL_MODE = "special_mode"
    CONSTANT_RESULT = "constant_result"
    FOREIGN_CALL = "foreign_call"
    SPECIAL_INPUT = "special_input"
    OPAQUE_OBJECT = "opaque_object"
    UNCOVERED_CODE = "uncovered_code"
    UNACCOUNTED_CODE = "unaccounted_code"
    SET_ORDER = "set_order"
    WHOLE_ENVIRONMENT = "whole_environment"
    UNPORTABLE_GUARD = "unportable_guard"
    UNPORTABLE_GLOBAL = "unportable_global"
    UNCACHED_GRAPH = "uncached_graph"


class UncacheableTrace(Refused):
    """Another process could not tell whether this trace is right for it."""

    def __init__(self, why: BypassReason, detail: str) -> None:
        super().__init__(detail)
        self.why = why


def report(cache: Cache, name: str, refusal: UncacheableTrace) -> None:
    why, detail = refusal.why.value, str(refusal)[:500]
    cache.emit(Event("skip", "trace", name=name, reason=why, detail=detail), explain=True)
