"""A stored trace: made from a recording once it is proved safe, and installed on a hit."""

import dataclasses
import functools
import json
import pickle
from collections import Counter
from typing import Any

import torch

from cachekit import Cache, Files, Key, digest
from cachekit_plugins.common import gpu_text
from cachekit_plugins.fingerprints import distributed, extensions, node_metadata, untraced_calls
from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.fingerprints.gpu import CURRENT_DEVICE
from cachekit_plugins.fingerprints.graph_facts import inventory_of
from cachekit_plugins.fingerprints.inputs import MISALIGNED, OFFSETS
from cachekit_plugins.fingerprints.observation import UNACCOUNTED
from cachekit_plugins.layers.graphs import any_gpu, graph_conditions, graph_keys
from cachekit_plugins.traces import (
    aftermath,
    bytecode,
    captured_graph,
    ddp_split,
    gathering,
    generated_globals,
    guards,
    instructions,
    pickling,
    skips,
    stored_graph,
    variable_kinds,
)
from cachekit_plugins.traces.aftermath import Aftermath
from cachekit_plugins.traces.deferred_imports import Deferral
from cachekit_plugins.traces.frame import Frame
from cachekit_plugins.traces.objects import current_gpu, device_name, is_a_gpu
from cachekit_plugins.traces.recording import Attempt, Recording
from cachekit_plugins.traces.skips import SkipReason, UncacheableTrace, place_of
from cachekit_plugins.traces.validator import Dependencies, TraceValidator, digest_of

_FILE = "trace.pickle"
COMPARED = ("graph", "bytecode", "guards")
# The outcome also holds these, for the audit.
GRAPH_TEXT, SHAPE_GUARDS = "graph text", "shape guards"
# A trace's stand-in graph lacks these facts. The signer is in the trace's key, and the others
# follow from the objects that the validator compares.
_NOT_OF_THE_STAND_IN = (
    *("signer", "triton kernels", CURRENT_DEVICE, MISALIGNED),
    *(node_metadata.ANNOTATIONS, node_metadata.ORIGINS),
)
# These facts follow from the rank, its groups and the meshes, which the validator compares.
_SETTLED_BY_THE_RANK = ("process groups", "meshes")
_SHARED_INPUTS, _SUBCLASS = "shared inputs", "tensor subclass "


@dataclasses.dataclass
class Trace:
    """The stored result of tracing one frame."""

    dependencies: Dependencies
    expected: bytes  # This joins the digests of the validator's lines.
    code: bytecode.Bytecode | None  # There is none for a frame that Dynamo skips.
    sizes_seen: dict[str, Any]
    graph_key: str | None
    graph_guards: str = ""
    outcome: dict[str, str] = dataclasses.field(default_factory=dict)  # `check` compares these.
    split: ddp_split.Split | None = None
    parts: tuple[tuple[str, str], ...] = ()  # A split graph has a key and guards for each part.
    bypasses_subclasses: bool = False
    is_of_one_rank: bool = False
    aftermath: Aftermath | None = None
    # For a frame that is skipped, these are Dynamo's actions for it and for the frames below it.
    actions: tuple[int, ...] = ()

    def files(self) -> dict[str, bytes]:
        return {_FILE: pickling.dumps(self, lambda _: None, SkipReason.CONSTANT_RESULT)}

    @staticmethod
    def from_files(files: Files) -> "Trace":
        trace: Trace = pickling.loads_plain(files[_FILE])
        return trace


def build_trace(cache: Cache, recording: Recording, result: Any) -> Trace:
    """Raise `UncacheableTrace` unless a reader could validate all that went into this trace."""
    frame, attempt, guarded_code = recording.frame, recording.attempt, result.guarded_code
    if attempt.refusal:
        raise attempt.refusal
    if recording.watch.is_blind:
        raise UncacheableTrace(
            SkipReason.SPECIAL_MODE, "it is compiled under a debugger and a profiler"
        )
    instructions.note_failed_imports(recording)
    foreign_code = recording.observation.conditions()
    if UNACCOUNTED in foreign_code:
        raise UncacheableTrace(SkipReason.UNACCOUNTED_CODE, foreign_code[UNACCOUNTED])
    for kind, place in attempt.kinds.items():
        with skips.at(place):
            variable_kinds.cover_of(kind)
    made = generated_globals.classify(attempt, frame.globals)
    seen = _the_graph(attempt, [generated.kind for generated in made.values()])
    keys = _keys_of(cache, seen) if seen else []
    _complete_recipe(attempt, seen, keys)
    dependencies, places = gathering.dependencies_of(
        cache, recording, made, has_exact_sizes=not guarded_code or attempt.uses_hints
    )
    dependencies.foreign_code = json.dumps(foreign_code)
    validator = TraceValidator(cache, frame, dependencies)
    frame.answers = recording.constants
    with gathering.describing(validator, places):
        lines = list(validator.lines())
        if not validator.guard_manager.check(frame.locals):
            raise UncacheableTrace(
                SkipReason.UNPORTABLE_GUARD, "its guards do not hold when they are built again"
            )
        if guarded_code:
            _require_same_guards(guarded_code.guard_manager, validator, list(made))
    _require_covered(frame, attempt, validator)
    if seen:
        _require_same_graph_key(keys, seen, validator)
    expected = b"".join(digest_of(text) for _, text in lines)
    sizes_seen = pickle.loads(pickle.dumps(dict(frame.sizes_seen())))  # Dynamo changes it in place.
    trace = Trace(
        dependencies, expected, None, sizes_seen, " ".join(seen.torch_keys) if seen else None
    )
    trace.aftermath = recording.aftermath
    if guarded_code:
        trace.code = bytecode.serialize(recording, guarded_code.code, made, validator.description)
    else:
        strategy = result.frame_exec_strategy
        trace.actions = (int(strategy.cur_action), int(strategy.recursive_action))
    trace.outcome = _outcome(trace, attempt, made, guarded_code)
    if seen:
        trace.split, trace.bypasses_subclasses = seen.split, seen.bypasses_subclasses
    if distributed.is_initialized():
        placement = distributed.placement()
        trace.is_of_one_rank = any(placement in text for _, text in lines)
    return trace


def _outcome(
    trace: Trace,
    attempt: Attempt,
    made: dict[str, generated_globals.GeneratedGlobal],
    guarded_code: Any,
) -> dict[str, str]:
    kinds = {name: generated.kind for name, generated in made.items()}
    code = guarded_code and guarded_code.code
    code = code and code.replace(
        co_names=tuple(kinds.get(name, name) for name in code.co_names),
        co_consts=_for_any_gpu(code.co_consts),
    )
    shape_guards = attempt.recipe.shape_guards if attempt.recipe else []
    return {
        "graph": " ".join(map(any_gpu.for_any, str(trace.graph_key).split())),
        "bytecode": code_digest(code) if code else str(trace.actions),
        "guards": digest(trace.expected, *shape_guards),
        SHAPE_GUARDS: digest(*shape_guards),
        GRAPH_TEXT: gpu_text.without_index(
            "".join(it.text for it in attempt.graphs), current_gpu()
        ),
    }


def _for_any_gpu(constant: Any) -> Any:
    if type(constant) is tuple:
        return tuple(map(_for_any_gpu, constant))
    return device_name(constant) if is_a_gpu(constant) else constant


def _load_graph(cache: Cache, frame: Frame, trace: Trace, validator: TraceValidator) -> Any:
    loaded = []
    inventory = functools.cache(lambda: inventory_of("aot", validator.stand_in))
    with frame.as_in_backend(), graph_conditions.checked_against(inventory):
        for key, its_guards in trace.parts or [(str(trace.graph_key), trace.graph_guards)]:
            is_moved = trace.dependencies.is_for_any_gpu and any_gpu.gpu_of(key) is not None
            own = any_gpu.appended(any_gpu.for_any(key), current_gpu()) if is_moved else key
            if (part := stored_graph.load(cache, own, its_guards)) is None:
                return None
            loaded.append(part)
    return stored_graph.as_installed(
        trace.split.join(loaded) if trace.split else loaded[0],
        [validator.values.of(source) for source in validator.recipe.held],
        bypasses_subclasses=trace.bypasses_subclasses,
    )


def install(cache: Cache, frame: Frame, trace: Trace, validator: TraceValidator) -> Any:
    """What `_compile` would have returned, or None if the graph is gone."""
    dynamo, compiled = torch._dynamo, None
    if trace.code is None:
        _leave_behind(cache, frame, trace, validator)
        actions = map(dynamo.types.FrameAction, trace.actions)
        return dynamo.types.ConvertFrameReturn(dynamo.types.FrameExecStrategy(*actions))
    if trace.graph_key and (compiled := _load_graph(cache, frame, trace, validator)) is None:
        return None
    names, kinds = validator.names, trace.dependencies.made_kinds
    code, values = bytecode.deserialize(trace.code, frame, names, validator.description)
    for name, kind, value in zip(names, kinds, values, strict=True):
        if kind == "resume":
            value = generated_globals.resume_function(name, value, frame.globals)
        elif kind == "constant":
            value = frame.answers[value][1]
        # Globals of the other kinds were installed earlier, for the guards.
        if kind in ("graph", "resume", "object", "constant"):
            validator.installation.add(name, compiled if kind == "graph" else value)

    guard_manager = validator.filtered_guards()
    validator.installation.keep_as_long_as(code)
    validator.mark_addresses()
    dynamo.utils.orig_code_map[code] = frame.code
    dynamo.convert_frame.output_codes.add(code)
    _leave_behind(cache, frame, trace, validator)
    compile_id = frame.arguments["compile_id"]
    label = f"Torch-Compiled Region: {compile_id}"
    guarded = dynamo.types.GuardedCode(code, guard_manager, compile_id, label)
    return dynamo.types.wrap_guarded_code(guarded)


def _leave_behind(cache: Cache, frame: Frame, trace: Trace, validator: TraceValidator) -> None:
    aftermath.extend_kernel_table(validator.located.kernels, validator.located.argument_sets)
    frame.sizes_seen().update(trace.sizes_seen)
    if trace.aftermath:
        trace.aftermath.repeat(frame.code, frame.globals)
        cache.state(Deferral).promise(trace.aftermath.modules)


def _the_graph(attempt: Attempt, made_kinds: list[str]) -> captured_graph.CapturedGraph | None:
    if attempt.recipe is None or not made_kinds.count("graph") == len(attempt.graphs) <= 1:
        raise UncacheableTrace(
            SkipReason.UNCACHED_GRAPH,
            "Dynamo or its backend gave up on its graph",
            "Run it with TORCH_LOGS=graph_breaks to see why",
        )
    if attempt.graphs and not attempt.graphs[0].has_its_keys:
        raise UncacheableTrace(
            SkipReason.UNCACHED_GRAPH, "torch makes no AOTAutograd key for its graph"
        )
    return attempt.graphs[0] if attempt.graphs else None


def _keys_of(cache: Cache, seen: captured_graph.CapturedGraph) -> list[Key]:
    if seen.split and seen.held:
        raise UncacheableTrace(SkipReason.DISTRIBUTED, "DDP splits a graph that holds tensors")
    keys = []
    for torch_key in seen.torch_keys:
        made = graph_keys.record_of(cache, torch_key)
        if made and made.unaccounted:
            raise UncacheableTrace(SkipReason.UNACCOUNTED_CODE, made.unaccounted)
        if (key := graph_keys.key_for(cache, "aot", torch_key)) is None:
            raise UncacheableTrace(
                SkipReason.UNCACHED_GRAPH, "what its graph depends on could not be found out"
            )
        keys.append(key)
    return keys


def _complete_recipe(
    attempt: Attempt, seen: captured_graph.CapturedGraph | None, keys: list[Key]
) -> None:
    assert attempt.recipe
    attempt.recipe.optimizers = tuple(attempt.optimizers.values())
    if seen:
        attempt.recipe.held = seen.held
        by_inputs = (_SHARED_INPUTS, _SUBCLASS, untraced_calls.ROOT)
        if any(name.startswith(by_inputs) for key in keys for name in key.facts):
            attempt.recipe.inputs = (*seen.held, *seen.inputs)


def _require_same_guards(stock: Any, validator: TraceValidator, made: list[str]) -> None:
    """No guard is dropped: those that a reader builds are, line for line, those of Dynamo."""
    rebuilt = "\n\n".join(map(guards.as_checked, guards.text_of(validator.filtered_guards())))
    for fresh, name in zip(validator.names, made, strict=True):
        rebuilt = rebuilt.replace(fresh, name)
    theirs = "\n\n".join(map(guards.as_checked, guards.text_of(stock)))
    ours, dynamos = Counter(rebuilt.split("\n\n")), Counter(theirs.split("\n\n"))
    if differing := sorted((dynamos - ours) + (ours - dynamos)):
        raise UncacheableTrace(
            SkipReason.UNPORTABLE_GUARD,
            f"{guards.label_of(differing[0])} is not built the same again",
        )


def _require_covered(frame: Frame, attempt: Attempt, validator: TraceValidator) -> None:
    """Each traced function is one that the validator describes, or is torch's or Python's."""
    description = validator.description
    for code in (frame.code, *attempt.users_codes):
        if code_digest(code) not in description.codes:
            raise UncacheableTrace(
                SkipReason.UNCOVERED_CODE, f"no guard leads to {code.co_name}"
            ).at(place_of(code))


def _require_same_graph_key(
    keys: list[Key], seen: captured_graph.CapturedGraph, validator: TraceValidator
) -> None:
    """A reader compares the facts of the stand-in, so those must settle the graph's own."""
    for name, value in sorted({fact for key in keys for fact in key.facts.items()}):
        # What lies between a graph's parts, or inside it, follows from its code and its inputs.
        is_derived = name in validator.graph_facts and name.startswith((_SUBCLASS, OFFSETS))
        is_derived |= name.startswith(_SUBCLASS) and name.endswith(extensions.METADATA)
        is_derived |= seen.split is not None and name in (_SHARED_INPUTS, ddp_split.PART_FACT)
        is_settled = is_derived or name in (*_NOT_OF_THE_STAND_IN, *_SETTLED_BY_THE_RANK)
        ours = validator.graph_facts.get(name)
        if not is_settled and value not in (ours, gpu_text.without_index(str(ours), current_gpu())):
            raise UncacheableTrace(
                SkipReason.UNCACHED_GRAPH, f"the fact {name} depends on the graph itself"
            )
    described = {id(_innermost(obj)) for obj in validator.description.objects if _is_triton(obj)}
    if any(id(_innermost(kernel)) not in described for kernel in seen.kernels):
        raise UncacheableTrace(
            SkipReason.UNCOVERED_CODE, "no guard leads to one of its Triton kernels"
        )


def _is_triton(obj: object) -> bool:
    return str(type(obj).__module__).startswith("triton.")


def _innermost(kernel: Any) -> Any:
    """Dynamo makes autotuners of its own around the user's function."""
    return _innermost(kernel.fn) if _is_triton(kernel) and hasattr(kernel, "fn") else kernel
