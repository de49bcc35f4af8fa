"""Turns a recording into the list of all that a reader has to check."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from cachekit import Cache
from cachekit_plugins.fingerprints.code_objects import code_digest, quoted_names
from cachekit_plugins.fingerprints.libraries import has_user_code
from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.layers.graphs import any_gpu
from cachekit_plugins.traces import addresses, ddp_split, gpu_reads, guards, locating, pickling
from cachekit_plugins.traces.description import Depth
from cachekit_plugins.traces.generated_globals import GeneratedGlobal
from cachekit_plugins.traces.objects import current_gpu, is_a_gpu, name_of_global
from cachekit_plugins.traces.reads import collect_reads
from cachekit_plugins.traces.recording import Recording
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace
from cachekit_plugins.traces.validator import READ_ERRORS, Dependencies, TraceValidator

# DDP splits a graph by the storages of its parameters, and passes over those with this mark.
_READ_BY_DDP = ("untyped_storage", "_ddp_ignored")


def dependencies_of(
    cache: Cache,
    recording: Recording,
    made: Mapping[str, GeneratedGlobal],
    *,
    has_exact_sizes: bool,
) -> tuple[Dependencies, dict[Any, str]]:
    """Return them, and the user's line at which each source was read.

    A frame `has_exact_sizes` if it has gone by its dynamic sizes in a way that no guard holds.
    """
    attempt, recipe = recording.attempt, recording.attempt.recipe
    assert recipe
    imports = {k: v for each in (*recording.earlier, attempt) for k, v in each.imports.items()}
    known_globals = {*recording.globals_before, *imports, *made}
    wrapped = collect_reads(recording, known_globals)
    recipe.reads = _left_open(recipe, wrapped.reads, recording, has_exact_sizes=has_exact_sizes)
    tensors = [check.source for check in recipe.checks if check.method == "TENSOR_MATCH"]
    # Dynamo leaves some inputs without a guard, such as an optimizer's gradients.
    unguarded = {it for graph in attempt.graphs for it in graph.inputs}.difference(tensors)
    unguarded_inputs = (source for source in wrapped.reads if source in unguarded)
    recipe.shapes = (*wrapped.shapes, *unguarded_inputs, *(tensors if has_exact_sizes else ()))
    recipe.scopes = tuple(
        (name, attempt.scopes[id(attempt.made_globals[name])])
        for name, generated in made.items()
        if generated.kind == "globals"
    )
    numbers = {name: number for number, name in enumerate(made)}

    def refer(obj: Any) -> pickling.Reference | None:
        addresses.require_absent(attempt.addresses, obj, "a guard")
        return ("name", numbers[obj]) if type(obj) is str and obj in numbers else None

    def refer_in_guards(obj: Any) -> pickling.Reference | None:
        # A guard's source holds the device's text, and with it the index.
        attempt.names_a_gpu |= is_a_gpu(obj)
        name = name_of_global(obj)
        return ("global", name.encode()) if name and has_user_code(obj) else refer(obj)

    def of_kinds(*kinds: str) -> Iterator[tuple[int, Any]]:
        return ((numbers[name], it.value) for name, it in made.items() if it.kind in kinds)

    calls = locating.calls_to_account_for(recording)
    run_names = locating.names_of_what_ran(recording, calls)
    names = _names(recording, recipe)
    for tried in (attempt, *recording.earlier):
        gpu_reads.require_no_card(tried, {*names, *tried.names})
    dependencies = Dependencies(
        recipe=pickling.dumps(recipe, refer_in_guards, SkipReason.UNPORTABLE_GUARD),
        made_kinds=[generated.kind for generated in made.values()],
        made_modules=dict(of_kinds("module")),
        imports=imports,
        names=sorted(names),
        variables=attempt.variables,
        questions=attempt.questions,
        outline=attempt.graphs[0].outline if attempt.graphs else None,
        made_others=tuple(of_kinds("scope", "members", "class", "optimizer")),
        submodules=sorted(it for it in wrapped.modules | names if "." in it and it in sys.modules),
        called=sorted({code_digest(call.code) for call in calls}),
        ran=sorted(map(code_digest, recording.watch.codes.values())) if calls else (),
        run_names=sorted(run_names),
    )
    # Objects are numbered in the order in which they are described, so the writer describes them
    # once as a reader will.
    first = TraceValidator(cache, recording.frame, dependencies)
    with describing(first, wrapped.places):
        list(first.lines_by_source())
        first.source = None
        dependencies.deepened = locating.deepen(first.description, wrapped.loose, calls, run_names)
        locating.require_described(first.description, calls)
        dependencies.located = locating.dumps(
            recording, first.description, refer, wrapped.reads.__contains__
        )
    # What code does with a device where it is not traced cannot be seen.
    is_run = bool(calls) or any(depth != Depth.NAMED.name for _, depth in dependencies.deepened)
    is_unseen = first.description.has_a_gpu and is_run
    is_named = any(map(gpu_reads.may_know_the_index, (attempt, *recording.earlier)))
    keys = [key for graph in attempt.graphs for key in graph.torch_keys]
    stays = bool(dependencies.outline and dependencies.outline.has_a_gpu) and (
        any(any_gpu.gpu_of(key) != current_gpu() for key in keys)
    )
    dependencies.is_for_any_gpu = not (is_unseen or is_named or stays or "get_device" in names)
    return dependencies, wrapped.places


@contextlib.contextmanager
def describing(validator: TraceValidator, places: Mapping[Any, str]) -> Iterator[None]:
    """What a writer cannot describe, no reader could. The refusal names where it was read."""
    try:
        yield
    except (UncacheableTrace, Unaccounted, *READ_ERRORS) as error:
        if isinstance(error, UncacheableTrace):
            refusal = error
        elif isinstance(error, Unaccounted):
            refusal = UncacheableTrace(SkipReason.UNACCOUNTED_CODE, str(error))
        else:
            detail = f"a guard cannot be built again ({error!r})"
            refusal = UncacheableTrace(SkipReason.UNPORTABLE_GUARD, detail)
        ours = (
            place for it, place in places.items() if it.name == getattr(validator.source, "name", 0)
        )
        raise refusal.at(next(ours, "")) from None
    finally:
        validator.installation.undo()


def _left_open(
    recipe: guards.Recipe, reads: Mapping[Any, bool], recording: Recording, *, has_exact_sizes: bool
) -> tuple[tuple[Any, bool], ...]:
    """Leave out the reads that the description of the checks has already."""
    visited: set[Any] = set()
    for check in recipe.checks:
        list(guards.with_bases(check.source, visited))
    whole = {check.source for check in recipe.checks if check.method in guards.BY_VALUE}
    sized = {check.source for check in recipe.checks if check.method == "SEQUENCE_LENGTH"}
    values, left = guards.Values(recording.frame), []
    for source, is_whole in reads.items():
        kind = type(values.of(source))
        is_whole = is_whole or (has_exact_sizes and kind in (int, float))
        is_new = source not in visited or (kind in guards.SIZED and source not in sized)
        if source not in whole and (is_whole or is_new):
            left.append((source, is_whole))
    return tuple(left)


def _names(recording: Recording, recipe: guards.Recipe) -> set[str]:
    frame, attempts = recording.frame, (recording.attempt, *recording.earlier)
    codes = {id(code): code for each in attempts for code in (frame.code, *each.codes)}.values()
    names = {name for code in codes for name in (code.co_name, *code.co_names, *quoted_names(code))}
    names.discard(frame.code.co_name if "torch_dynamo_resume" in frame.code.co_name else "")
    names.update(_READ_BY_DDP if ddp_split.bucket_inputs(frame.arguments["compiler_fn"]) else ())
    names.update(*(each.names for each in attempts))
    visited: set[Any] = set()
    for source in (*(check.source for check in recipe.checks), *(it for it, _ in recipe.reads)):
        for step in guards.with_bases(source, visited):
            parts = (getattr(step, part, None) for part in ("member", "index"))
            names.update(part for part in parts if type(part) is str)
    return names
