"""Stands before Dynamo's `_compile`: serves a frame from the store, or has it traced and stored."""

import inspect
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from cachekit import Cache, collector
from cachekit.entry import Entry
from cachekit.key import Key
from cachekit.messages import describe
from cachekit.reasons import Miss
from cachekit.seams import SeamMismatch, Seams
from cachekit_plugins.fingerprints.toolchain import torch_release
from cachekit_plugins.layers import programs
from cachekit_plugins.traces import guards, recording, refusals, storing
from cachekit_plugins.traces.evidence import Evidence
from cachekit_plugins.traces.frame import Frame
from cachekit_plugins.traces.refusals import Unprovable
from cachekit_plugins.traces.trace import Trace, install, prove

# What Dynamo leaves unguarded is not told by any signature, so a newer one is not trusted.
_NEWEST_TORCH = (2, 16)
_ARGUMENTS = (
    *("code", "globals", "locals", "closure", "compiler_fn", "one_graph", "export", "hooks"),
    *("cache_entry", "cache_size", "compile_id"),
)


def _look_up(
    cache: Cache, frame: Frame, key: Key, inputs: dict[str, str]
) -> tuple[Any, Trace | None]:
    """What to return to Dynamo, if anything; and the trace that is right for this call."""
    chosen: list[tuple[Trace, Evidence]] = []
    differences: dict[str, str] = {}

    def accept(entry: Entry) -> bool:
        name = entry.header["key"]
        if name not in differences:
            trace = Trace.from_files(entry.files)
            evidence = Evidence(cache, frame, trace.dependencies)
            chosen.append((trace, evidence))
            if (difference := evidence.first_difference(trace.expected)) is None:
                return True
            differences[name] = difference
            chosen.pop()[1].installation.undo()
        return False

    with cache.lookup("trace") as lookup:
        lookup.inputs = lambda: inputs
        try:
            if lookup.find_variant(key, accept) is None:
                if lookup.reason is Miss.GUARD_FAILED:
                    lookup.miss(Miss.CHANGED, next(iter(differences.values())))
            elif cache.settings.traces == "check":
                lookup.miss(Miss.CHECKED)
                lookup.inputs = None
                return None, chosen[0][0]
            elif (result := install(cache, frame, *chosen[0])) is not None:
                return result, chosen[0][0]
            else:
                lookup.miss(Miss.INCOMPLETE, "its graph is missing or did not load")
        except Exception as error:  # noqa: BLE001 - the frame is traced instead
            lookup.reject(Miss.UNLOADABLE, describe(error))
        finally:
            for _, evidence in chosen:
                evidence.installation.undo()
    return None, None


def _compare(cache: Cache, name: str, stored: Trace, fresh: Trace | Unprovable) -> None:
    if isinstance(fresh, Unprovable):
        what = f"a new trace, which is refused ({fresh})"
    elif parts := [part for part, text in fresh.outcome.items() if stored.outcome[part] != text]:
        what = f"a new trace in its {' and '.join(parts)}"
    else:
        return
    text = f"the stored trace of {name} would have been served, but differs from {what}."
    cache.report_fault(f"check {name}", "trace", text, reason="differs")


def _trace(frame: Frame, compile_frame: Callable[[], Any]) -> tuple[Any, recording.Recording]:
    record = recording.Recording(frame)
    reset = recording.current.set(record)
    try:
        return compile_frame(), record
    finally:
        recording.current.reset(reset)


def _serve(cache: Cache, frame: Frame, compile_frame: Callable[[], Any]) -> Any:
    try:
        frame.require_ordinary()
    except Unprovable as refusal:
        refusals.report(cache, frame.name, refusal)
        return compile_frame()
    key = None
    with cache.contained("trace", "make the key of a trace"):
        key, inputs = frame.key(cache)
    if key is None:
        return compile_frame()
    programs.begin_first_frame(cache, frame.code, frame.locals)
    with collector.sparing():
        served, stored = (
            (None, None) if frame.must_be_traced() else _look_up(cache, frame, key, inputs)
        )
    if served is not None:
        return served

    result, record = _trace(frame, compile_frame)
    if result.guarded_code is None:  # Dynamo skips this frame.
        return result
    ended = time.monotonic()
    fresh: Trace | Unprovable | None = None
    with cache.contained("trace", "store a trace"), collector.sparing():
        try:
            fresh = prove(cache, record, result.guarded_code)
            storing.store(cache, record, key, inputs, fresh, ended)
        except Unprovable as refusal:
            fresh = refusal
            refusals.report(cache, frame.name, refusal)
    if stored and fresh:
        _compare(cache, frame.name, stored, fresh)
    return result


def attach(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    if torch_release() > _NEWEST_TORCH:
        raise SeamMismatch(f"torch {torch.__version__} is newer than the layer knows")
    signature = inspect.signature(convert_frame._compile)
    if missing := [name for name in _ARGUMENTS if name not in signature.parameters]:
        raise SeamMismatch(f"Dynamo's _compile takes no {missing[0]}")
    guards.require_known_internals()

    def compile_frame(original: Any, *args: Any, **kwargs: Any) -> Any:
        frame = Frame(signature.bind(*args, **kwargs).arguments)
        reset = recording.current.set(None)  # A compile inside a compile is not a part of it.
        try:
            return _serve(cache, frame, lambda: original(*args, **kwargs))
        finally:
            recording.current.reset(reset)

    recording.attach(seams)
    seams.wrap(convert_frame, "_compile", compile_frame)
