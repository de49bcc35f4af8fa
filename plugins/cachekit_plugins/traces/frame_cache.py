"""Wraps Dynamo's `_compile`: it serves a frame from the store, or has it traced and stored."""

import inspect
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from cachekit import Cache, Entry, Key, Miss, Patches, SeamMismatch, Seams
from cachekit_plugins.common.context import setting
from cachekit_plugins.fingerprints.observation import Observation
from cachekit_plugins.layers.graphs import audit
from cachekit_plugins.layers.graphs.graph_conditions import key_of_this_rank
from cachekit_plugins.traces import bypass, comparing, guards, recording, storing
from cachekit_plugins.traces.bypass import UncacheableTrace
from cachekit_plugins.traces.deferred_imports import Deferral
from cachekit_plugins.traces.frame import Frame
from cachekit_plugins.traces.trace import Trace, build_trace, install
from cachekit_plugins.traces.validator import TraceValidator

PATCHES = Patches()
_ARGUMENTS = (
    *("code", "globals", "locals", "closure", "compiler_fn", "one_graph", "export", "hooks"),
    *("cache_entry", "cache_size", "compile_id"),
)


class _State:
    """The signature is taken at the import, before a program can wrap the function."""

    signature: inspect.Signature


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
    differences: dict[str, str] = {}

    def accept(entry: Entry) -> bool:
        name = entry.header["key"]
        if name not in differences:
            trace = Trace.from_files(entry.files)
            validator = TraceValidator(cache, frame, trace.dependencies)
            chosen.append((trace, validator))
            if (difference := validator.first_difference(trace.expected)) is None:
                return True
            differences[name] = difference
            chosen.pop()[1].installation.undo()
        return False

    with cache.lookup("trace") as lookup:
        lookup.key_inputs = lambda: inputs
        try:
            if lookup.find_variant(key, accept, fallback=key_of_this_rank(key)) is None:
                if lookup.reason is Miss.GUARD_FAILED:
                    lookup.miss(Miss.CHANGED, next(iter(differences.values())))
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


def _trace(frame: Frame, compile_frame: Callable[[], Any]) -> tuple[Any, recording.Recording]:
    record = recording.Recording(frame, Observation(frame.inventory(), is_traced=True))
    reset = recording.current.set(record)
    record.observation.start()
    try:
        return compile_frame(), record
    finally:
        record.observation.stop()
        recording.current.reset(reset)


def _serve(cache: Cache, frame: Frame, original: Callable[[], Any]) -> Any:
    deferral = cache.state(Deferral)

    def compile_frame() -> Any:
        deferral.end()
        return original()

    try:
        frame.require_ordinary()
    except UncacheableTrace as refusal:
        bypass.report(cache, frame.name, refusal)
        return compile_frame()
    key = None
    with cache.suppress_errors("trace", "make the key of a trace"):
        key, inputs = frame.key(cache)
    if key is None:
        return compile_frame()
    found = _Outcome() if frame.must_be_traced() else _look_up(cache, frame, key, inputs)
    if found.served is not None:
        return found.served
    # A trace is made with the compiler imported, and that may be all that differs from its writer.
    if deferral.end() and found.is_plain_miss:
        return _serve(cache, frame, original)

    result, record = _trace(frame, compile_frame)
    if result.guarded_code is None:  # Dynamo skips this frame.
        return result
    ended = time.monotonic()
    fresh: Trace | UncacheableTrace | None = None
    with cache.suppress_errors("trace", "store a trace"):
        try:
            fresh = build_trace(cache, record, result.guarded_code)
            if not found.audited:
                storing.store(cache, record, key, inputs, fresh, ended, found.count_miss)
        except UncacheableTrace as refusal:
            fresh = refusal
            bypass.report(cache, frame.name, refusal)
    if found.withheld and fresh and found.audited:
        comparing.run_audit(cache, found.audited, found.withheld, fresh)
    elif found.withheld and fresh:
        comparing.check(cache, frame.name, found.withheld, fresh)
    return result


@PATCHES.wrap("torch._dynamo.convert_frame:_compile")
def _compile_frame(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Serves a frame from its trace, or has it traced and stored."""
    frame = Frame(cache.state(_State).signature.bind(*args, **kwargs).arguments)
    with setting(recording.current, None):  # A compile inside a compile is not a part of it.
        return _serve(cache, frame, lambda: original(*args, **kwargs))


def attach(cache: Cache, convert_frame: ModuleType, seams: Seams) -> None:
    signature = cache.state(_State).signature = inspect.signature(convert_frame._compile)
    if missing := [name for name in _ARGUMENTS if name not in signature.parameters]:
        raise SeamMismatch(f"Dynamo's _compile takes no {missing[0]}")
    guards.require_known_internals()
    recording.PATCHES.attach(cache, seams)
    PATCHES.attach(cache, seams)
