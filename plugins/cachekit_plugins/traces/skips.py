"""Why a frame is not stored. Users see these names in `stats()` and in the line at exit."""

import contextlib
import os
from collections.abc import Iterator
from enum import Enum
from types import CodeType

from cachekit import Cache, Event, Refused


class SkipReason(str, Enum):
    """Why a frame's trace is not stored."""

    SWITCHED_OFF = "switched_off"
    OTHER_BACKEND = "other_backend"
    DISTRIBUTED = "distributed"
    CUDA_GRAPHS = "cuda_graphs"
    SPECIAL_MODE = "special_mode"
    CONSTANT_RESULT = "constant_result"
    FOREIGN_CALL = "foreign_call"
    SPECIAL_INPUT = "special_input"
    LAZY_MODULE = "lazy_module"
    OPAQUE_OBJECT = "opaque_object"
    UNCOVERED_VALUE = "uncovered_value"
    UNCOVERED_CODE = "uncovered_code"
    UNACCOUNTED_CODE = "unaccounted_code"
    SET_ORDER = "set_order"
    WHOLE_ENVIRONMENT = "whole_environment"
    UNPORTABLE_GUARD = "unportable_guard"
    UNPORTABLE_GLOBAL = "unportable_global"
    UNCACHED_GRAPH = "uncached_graph"


_AS_AN_ARGUMENT = "Work that value out before the compiled call, and pass it in"
_ADVICE = {
    SkipReason.SWITCHED_OFF: "Leave torch's graph caches on",
    SkipReason.OTHER_BACKEND: "Use the default backend",
    SkipReason.DISTRIBUTED: "Compile each block, or turn off the setting that has ranks talk",
    SkipReason.CUDA_GRAPHS: "Choose that with the `mode` of torch.compile",
    SkipReason.SPECIAL_MODE: "Compile it without that",
    SkipReason.CONSTANT_RESULT: _AS_AN_ARGUMENT,
    SkipReason.FOREIGN_CALL: "Define that function outside the compiled code",
    SkipReason.SPECIAL_INPUT: "Pass dense tensors, or keep them as buffers of a module",
    SkipReason.LAZY_MODULE: "Call the model once before you compile it",
    SkipReason.OPAQUE_OBJECT: _AS_AN_ARGUMENT,
    SkipReason.UNCOVERED_VALUE: _AS_AN_ARGUMENT,
    SkipReason.UNCOVERED_CODE: "Reach it through an argument, a global or an attribute",
    SkipReason.UNACCOUNTED_CODE: "Have that code go only by its arguments and by constants",
    SkipReason.SET_ORDER: "Use a tuple or a list",
    SkipReason.WHOLE_ENVIRONMENT: "Read each variable by a constant name",
    SkipReason.UNPORTABLE_GUARD: _AS_AN_ARGUMENT,
    SkipReason.UNPORTABLE_GLOBAL: "Make that object outside the compiled code, and pass it in",
    SkipReason.UNCACHED_GRAPH: "`cachekit explain` says why its graph is not stored",
}


class UncacheableTrace(Refused):
    """Another process could not tell whether this trace is right for it."""

    def __init__(self, why: SkipReason, detail: str, advice: str = "") -> None:
        super().__init__(detail)
        self.why, self.advice = why, advice or _ADVICE[why]
        self.place = ""

    def at(self, place: str) -> "UncacheableTrace":
        """Name the user's line, unless a nearer one is known."""
        self.place = self.place or place
        return self


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Name the user's line in a refusal, unless a nearer one is known."""
    try:
        yield
    except UncacheableTrace as refusal:
        refusal.at(place)
        raise


def place_of(code: CodeType, line: int | None = None) -> str:
    return f"{os.path.basename(code.co_filename)}, line {line or code.co_firstlineno}"


def report(cache: Cache, name: str, refusal: UncacheableTrace) -> None:
    detail = f"{refusal.place}: {str(refusal)[:250]}. {refusal.advice}"
    event = Event("skip", "trace", name=name, reason=refusal.why.value, detail=detail)
    cache.emit(event, explain=True)
