"""Wraps Dynamo's `_compile`: it serves a frame from the store, or has it traced and stored."""

import contextlib
import inspect
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch

from cachekit import Cache, Entry, Key, Miss, Patches, SeamMismatch, Seams
from cachekit.provisional import pristine
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints.observation import Observation
from cachekit_plugins.layers.graphs import audit
from cachekit_plugins.layers.graphs.graph_conditions import key_of_this_rank
from cachekit_plugins.traces import (
    aftermath,
    comparing,
    constant_calls,
    folded_calls,
    gpu_reads,
    guards,
    instructions,
    recording,
    skips,
    storing,
    wrapped_values,
)
from cachekit_plugins.traces.deferred_imports import Deferral
from cachekit_plugins.traces.frame import Frame
from cachekit_plugins.traces.skips import UncacheableTrace
from cachekit_plugins.traces.trace import Trace, build_trace, install
from cachekit_plugins.traces.validator import TraceValidator

PATCHES = Patches()
# These patch many methods, and so wait until a frame has to be traced.
_WATCH_THE_TRACKERS = (wrapped_values, folded_calls, instructions)
_ARGUMENTS = (
    *("code", "globals", "locals", "closure", "compiler_fn", "one_graph", "export", "hooks"),
    *("cache_entry", "cache_size", "compile_id"),
)


class _State:
    """The signature is taken at the import, before a program can wrap the function."""

    signature: inspect.Signature
    seams: Seams
    watches_trackers = False


class _Outcome(NamedTuple):
    """The result of looking for a frame's trace."""

    served: Any = None  # This is returned to Dynamo.
    withheld: Trace | None = None  # It would have been served, and is to be compared instead.
    audited: Key | None = None
    # A frame that turns out to have no trace, or one that is refused, has not missed.
    count_miss: Callable[[], None] = lambda: None
    is_plain_miss: bool = False  # Nothing of it has been counted or reported yet.


def _look_up(cache: Cache, frame: Frame, key: Key, inputs: dict[str, str]) -> _Outcome:
    chosen: list[tuple[Trace, TraceValidator]] = []
    differences: dict[str, tuple[int, str]] = {}

    def accept(entry: Entry) -> bool:
        name = entry.header["key"]
        if name not in differences:
            trace = Trace.from_files(entry.files)
            validator = TraceValidator(cache, frame, trace.dependencies)
            chosen.append((trace, validator))
            if (difference := validator.first_difference(trace.expected)) is None:
                return True
            differences[name] = validator.equal_lines, difference
            chosen.pop()[1].installation.undo()
        return False

    with cache.lookup("trace") as lookup:
        lookup.key_inputs = lambda: inputs
        try:
            if lookup.find_variant(key, accept, fallback=key_of_this_rank(key)) is None:
                if lookup.reason is Miss.GUARD_FAILED:
                    _, of_the_nearest = max(differences.values(), key=lambda it: it[0])
                    lookup.miss(Miss.CHANGED, of_the_nearest)
            elif (is_audited := audit.is_wanted(cache)) or cache.settings.traces == "check":
                lookup.miss(Miss.AUDITED if is_audited else Miss.CHECKED)
                lookup.key_inputs = None
                return _Outcome(None, chosen[0][0], lookup.key if is_audited else None)
            elif (result := install(cache, frame, *chosen[0])) is not None:
                return _Outcome(result)
            else:
                lookup.miss(Miss.INCOMPLETE, "its graph is missing or did not load")
        except Exception as error:  # noqa: BLE001 - the frame is traced instead
            lookup.reject(Miss.UNLOADABLE, error)
        finally:
            for _, validator in chosen:
                validator.installation.undo()
        is_plain = lookup.reason in (Miss.ABSENT, Miss.CHANGED)
        return _Outcome(count_miss=lookup.defer_miss(), is_plain_miss=is_plain)


def _trace(cache: Cache, record: recording.Recording, compile_frame: Callable[[], Any]) -> Any:
    state = cache.state(_State)
    if not state.watches_trackers:
        state.watches_trackers = True
        for module in (*_WATCH_THE_TRACKERS, gpu_reads):
            module.attach(state.seams)
    # Our wrappers add frames to each level of the traced code.
    sys.setrecursionlimit(raised := record.recursion_limit * 4 // 3)
    record.observation.start()
    try:
        with setting(recording.current, record), aftermath.noted(record.aftermath):
            return compile_frame()
    finally:
        record.watch.stop()
        record.observation.stop()
        if sys.getrecursionlimit() == raised:
            sys.setrecursionlimit(record.recursion_limit)


def _as_a_skip(frame: Frame, error: Exception) -> Any:
    """What Dynamo makes of an error that only has it leave the frame as it is."""
    box, returned = frame.arguments.get("convert_frame_box"), torch._dynamo.types.ConvertFrameReturn
    if frame.arguments["one_graph"] or box is None or box.error_on_graph_break:
        return None
    strategy = getattr(error, "frame_exec_strategy", None)
    return returned(strategy) if strategy else returned()


def _serve(cache: Cache, frame: Frame, original: Callable[[], Any]) -> Any:
    deferral = cache.state(Deferral)

    def compile_frame() -> Any:
        deferral.end()
        return original()

    try:
        frame.require_ordinary()
    except UncacheableTrace as refusal:
        skips.report(cache, frame.name, refusal.at(frame.place))
        return compile_frame()
    key, found = None, _Outcome()
    with pristine.at_rest():
        with cache.suppress_errors("trace", "make the key of a trace"):
            key, inputs = frame.key(cache)
        if key and not frame.must_be_traced():
            found = _look_up(cache, frame, key, inputs)
    if key is None:
        return compile_frame()
    if found.served is not None:
        return found.served
    # The writer had imported the whole compiler, so a miss is tried again once the deferred imports
    # are done.
    if deferral.end() and found.is_plain_miss:
        return _serve(cache, frame, original)

    record = recording.Recording(frame, Observation(frame.inventory(), is_traced=True))
    try:
        result = _trace(cache, record, compile_frame)
    except torch._dynamo.exc.Unsupported as error:
        if record.attempt.recipe and (skip := _as_a_skip(frame, error)):
            record.aftermath.counts.append(("frames", "ok", -1))  # Dynamo counts it as failed.
            _finish(cache, record, skip, (key, inputs), found)
        raise
    else:
        if result.guarded_code or record.attempt.recipe:
            _finish(cache, record, result, (key, inputs), found)
        return result
    finally:
        record.release()


def _finish(
    cache: Cache,
    record: recording.Recording,
    result: Any,
    keyed: tuple[Key, dict[str, str]],
    found: _Outcome,
) -> None:
    """Store the new trace, and compare it with one that was withheld."""
    frame, ended = record.frame, time.monotonic()
    fresh: Trace | UncacheableTrace | None = None
    with cache.suppress_errors("trace", "store a trace"):
        try:
            fresh = build_trace(cache, record, result)
            if not found.audited:
                keys = filter(None, (keyed, frame.key_after_tracing(cache, keyed[0])))
                storing.store(cache, record, list(keys), fresh, ended, found.count_miss)
        except UncacheableTrace as refusal:
            fresh = UncacheableTrace(refusal.why, str(refusal))  # Its traceback holds the model.
            skips.report(cache, frame.name, refusal.at(frame.place))
    if found.withheld and fresh and found.audited:
        comparing.run_audit(cache, found.audited, found.withheld, fresh)
    elif found.withheld and fresh:
        comparing.check(cache, frame.name, found.withheld, fresh)


@PATCHES.wrap("torch._dynamo.convert_frame:_compile")
def _compile_frame(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Serves a frame from its trace, or has it traced and stored."""
    frame = Frame(cache.state(_State).signature.bind(*args, **kwargs).arguments)
    outer = recording.current.get()  # A compile inside a compile is not a part of it.
    paused = outer.watch.paused() if outer else contextlib.nullcontext()
    with paused, setting(recording.current, None), _callbacks(frame):
        return _serve(cache, frame, lambda: original(*args, **kwargs))


def _callbacks(frame: Frame) -> contextlib.AbstractContextManager[None]:
    """They run around a hit too, and before the key is made, since they may change settings."""
    callback = torch._dynamo.callback
    # Dynamo runs the callbacks of such a frame itself, or gives up before them.
    if frame.must_be_traced():
        return contextlib.nullcontext()
    around: contextlib.AbstractContextManager[None] = callback.callback_handler.install_callbacks(
        callback.CallbackTrigger.DYNAMO, str(frame.arguments["compile_id"])
    )
    return around


def attach(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    signature = cache.state(_State).signature = inspect.signature(convert_frame._compile)
    if missing := [name for name in _ARGUMENTS if name not in signature.parameters]:
        raise SeamMismatch(f"Dynamo's _compile takes no {missing[0]}")
    guards.require_known_internals()
    cache.state(_State).seams = cache.state(Deferral).seams = seams
    for module in (recording, aftermath, constant_calls, *_WATCH_THE_TRACKERS):
        module.PATCHES.attach(cache, seams)
    PATCHES.attach(cache, seams)
