"""A stored trace: made from a recording once it is proved safe, and installed on a hit."""

import builtins
import dataclasses
import functools
import json
import pickle
from collections import Counter
from typing import Any

import torch

from cachekit import Cache, Files, Key, digest
from cachekit_plugins.fingerprints import distributed, node_metadata
from cachekit_plugins.fingerprints.code_objects import code_digest, quoted_names
from cachekit_plugins.fingerprints.gpu import CURRENT_DEVICE
from cachekit_plugins.fingerprints.graph_facts import inventory_of
from cachekit_plugins.fingerprints.inputs import MISALIGNED
from cachekit_plugins.fingerprints.observation import UNACCOUNTED
from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.layers.graphs import graph_conditions, graph_keys
from cachekit_plugins.traces import (
    addresses,
    bytecode,
    captured_graph,
    ddp_split,
    generated_globals,
    guards,
    pickling,
    stored_graph,
)
from cachekit_plugins.traces.bypass import BypassReason, UncacheableTrace
from cachekit_plugins.traces.frame import Frame
from cachekit_plugins.traces.recording import Attempt, Recording
from cachekit_plugins.traces.validator import READ_ERRORS, Dependencies, TraceValidator, digest_of

_FILE = "trace.pickle"
COMPARED = ("graph", "bytecode", "guards")
# The outcome also holds these, for the audit.
GRAPH_TEXT, SHAPE_GUARDS = "graph text", "shape guards"
# The key has the first. The others follow from what the validator describes.
_NOT_OF_THE_STAND_IN = (
    *("signer", "triton kernels", CURRENT_DEVICE, MISALIGNED),
    *(node_metadata.ANNOTATIONS, node_metadata.ORIGINS),
)
# The rank, with all its groups, and the description of each mesh settle these.
_SETTLED_BY_THE_RANK = ("process groups", "meshes")
_SHARED_INPUTS, _SUBCLASS = "shared inputs", "tensor subclass "
# DDP splits a graph by the storages of its parameters, and passes over those with this mark.
_READ_BY_DDP = ("untyped_storage", "_ddp_ignored")


@dataclasses.dataclass
class Trace:
    """The stored result of tracing one frame."""

    dependencies: Dependencies
    expected: bytes  # This joins the digests of the validator's lines.
    code: bytecode.Bytecode
    sizes_seen: dict[str, Any]
    graph_key: str | None
    graph_guards: str = ""
    outcome: dict[str, str] = dataclasses.field(default_factory=dict)  # `check` compares these.
    split: ddp_split.Split | None = None
    parts: tuple[tuple[str, str], ...] = ()  # A split graph has a key and guards for each part.
    bypasses_subclasses: bool = False
    is_of_one_rank: bool = False

    def files(self) -> dict[str, bytes]:
        return {_FILE: pickling.dumps(self, lambda _: None, BypassReason.CONSTANT_RESULT)}

    @staticmethod
    def from_files(files: Files) -> "Trace":
        trace: Trace = pickling.loads_plain(files[_FILE])
        return trace


def build_trace(cache: Cache, recording: Recording, guarded_code: Any) -> Trace:
    """Raise `UncacheableTrace` unless a reader could validate all that went into this trace."""
    frame, attempt = recording.frame, recording.attempt
    if attempt.refusal:
        raise attempt.refusal
    foreign_code = recording.observation.conditions()
    if UNACCOUNTED in foreign_code:
        raise UncacheableTrace(BypassReason.UNACCOUNTED_CODE, foreign_code[UNACCOUNTED])
    made = generated_globals.classify(attempt, frame.globals)
    seen = _the_graph(attempt, [generated.kind for generated in made.values()])
    keys = _keys_of(cache, seen) if seen else []
    _complete_recipe(attempt, seen, keys)
    dependencies = _dependencies(frame, attempt, made, seen)
    dependencies.foreign_code = json.dumps(foreign_code)
    validator = TraceValidator(cache, frame, dependencies)
    try:
        lines = [text for _, text in validator.lines()]
    except Unaccounted as error:
        raise UncacheableTrace(BypassReason.UNACCOUNTED_CODE, str(error)) from None
    except READ_ERRORS as error:
        raise UncacheableTrace(
            BypassReason.UNPORTABLE_GUARD, f"a guard cannot be built again ({error!r})"
        ) from None
    finally:
        validator.installation.undo()
    _require_same_guards(guarded_code.guard_manager, validator, list(made), lines[-1])
    _require_covered(frame, attempt, validator)
    if seen:
        _require_same_graph_key(keys, seen, validator)
    code = bytecode.serialize(recording, guarded_code.code, made, validator.description)
    expected = b"".join(map(digest_of, lines))
    graph_key = " ".join(seen.torch_keys) if seen else None
    kinds = {name: generated.kind for name, generated in made.items()}
    names = tuple(kinds.get(name, name) for name in guarded_code.code.co_names)
    shape_guards = attempt.recipe.shape_guards if attempt.recipe else []
    outcome = {
        "graph": str(graph_key),
        "bytecode": code_digest(guarded_code.code.replace(co_names=names)),
        "guards": digest(expected, *shape_guards),
        SHAPE_GUARDS: digest(*shape_guards),
        GRAPH_TEXT: seen.text if seen else "",
    }
    sizes_seen = pickle.loads(pickle.dumps(dict(frame.sizes_seen())))  # Dynamo changes it in place.
    trace = Trace(dependencies, expected, code, sizes_seen, graph_key, outcome=outcome)
    if seen:
        trace.split, trace.bypasses_subclasses = seen.split, seen.bypasses_subclasses
    if distributed.is_initialized():
        placement = distributed.placement()
        trace.is_of_one_rank = any(placement in line for line in lines)
    return trace


def _load_graph(cache: Cache, frame: Frame, trace: Trace, validator: TraceValidator) -> Any:
    loaded = []
    inventory = functools.cache(lambda: inventory_of("aot", validator.stand_in))
    with frame.as_in_backend(), graph_conditions.checked_against(inventory):
        for key, its_guards in trace.parts or [(str(trace.graph_key), trace.graph_guards)]:
            if (part := stored_graph.load(cache, key, its_guards)) is None:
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
    if trace.graph_key and (compiled := _load_graph(cache, frame, trace, validator)) is None:
        return None
    names, kinds = validator.names, trace.dependencies.made_kinds
    code, values = bytecode.deserialize(trace.code, frame, names, validator.description)
    for name, kind, value in zip(names, kinds, values, strict=True):
        if kind == "resume":
            value = generated_globals.resume_function(name, value, frame.globals)
        if kind in ("graph", "resume", "object"):  # The guards have needed the others already.
            validator.installation.add(name, compiled if kind == "graph" else value)

    validator.installation.keep_as_long_as(code)
    validator.mark_addresses()
    dynamo.utils.orig_code_map[code] = frame.code
    dynamo.convert_frame.output_codes.add(code)
    frame.sizes_seen().update(trace.sizes_seen)
    compile_id = frame.arguments["compile_id"]
    label = f"Torch-Compiled Region: {compile_id}"
    guarded = dynamo.types.GuardedCode(code, validator.guard_manager, compile_id, label)
    return dynamo.types.wrap_guarded_code(guarded)


def _the_graph(attempt: Attempt, made_kinds: list[str]) -> captured_graph.CapturedGraph | None:
    if attempt.recipe is None or not made_kinds.count("graph") == len(attempt.graphs) <= 1:
        raise UncacheableTrace(BypassReason.SPECIAL_MODE, "its trace could not be followed")
    if attempt.graphs and not attempt.graphs[0].has_its_keys:
        raise UncacheableTrace(
            BypassReason.UNCACHED_GRAPH, "torch makes no AOTAutograd key for its graph"
        )
    return attempt.graphs[0] if attempt.graphs else None


def _keys_of(cache: Cache, seen: captured_graph.CapturedGraph) -> list[Key]:
    if seen.split and seen.held:
        raise UncacheableTrace(BypassReason.DISTRIBUTED, "DDP splits a graph that holds tensors")
    keys = []
    for torch_key in seen.torch_keys:
        made = graph_keys.record_of(cache, torch_key)
        if made and made.unaccounted:
            raise UncacheableTrace(BypassReason.UNACCOUNTED_CODE, made.unaccounted)
        if (key := graph_keys.key_for(cache, "aot", torch_key)) is None:
            raise UncacheableTrace(
                BypassReason.UNCACHED_GRAPH, "what its graph depends on could not be found out"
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
        if any(name.startswith((_SHARED_INPUTS, _SUBCLASS)) for key in keys for name in key.facts):
            attempt.recipe.inputs = (*seen.held, *seen.inputs)


def _dependencies(
    frame: Frame,
    attempt: Attempt,
    made: dict[str, generated_globals.GeneratedGlobal],
    seen: captured_graph.CapturedGraph | None,
) -> Dependencies:
    assert attempt.recipe
    codes = {frame.code, *attempt.codes}
    names = {name for code in codes for name in (code.co_name, *code.co_names, *quoted_names(code))}
    names.discard(frame.code.co_name if "torch_dynamo_resume" in frame.code.co_name else "")
    names.update(_READ_BY_DDP if ddp_split.bucket_inputs(frame.arguments["compiler_fn"]) else ())
    visited: set[Any] = set()
    for check in attempt.recipe.checks:
        for source in guards.with_bases(check.source, visited):
            steps = (getattr(source, step, None) for step in ("member", "index"))
            names.update(step for step in steps if type(step) is str)
    numbers = {name: number for number, name in enumerate(made)}

    def refer(obj: Any) -> pickling.Reference | None:
        addresses.require_absent(attempt.addresses, obj, "a guard")
        return ("name", numbers[obj]) if type(obj) is str and obj in numbers else None

    return Dependencies(
        recipe=pickling.dumps(attempt.recipe, refer, BypassReason.UNPORTABLE_GUARD),
        made_kinds=[generated.kind for generated in made.values()],
        made_modules={
            numbers[n]: generated.value
            for n, generated in made.items()
            if generated.kind == "module"
        },
        imports=attempt.imports,
        names=sorted(names),
        probes=sorted(attempt.probes),
        variables=attempt.variables,
        questions=attempt.questions,
        outline=seen.outline if seen else None,
        made_others=tuple(
            (numbers[n], generated.value)
            for n, generated in made.items()
            if generated.kind in ("scope", "optimizer")
        ),
    )


def _require_same_guards(
    stock: Any, validator: TraceValidator, made: list[str], verdict: str
) -> None:
    """No guard is dropped: those that a reader builds are, line for line, those of Dynamo."""
    rebuilt = "\n\n".join(map(guards.as_checked, guards.text_of(validator.guard_manager)))
    for fresh, name in zip(validator.names, made, strict=True):
        rebuilt = rebuilt.replace(fresh, name)
    theirs = "\n\n".join(map(guards.as_checked, guards.text_of(stock)))
    ours, dynamos = Counter(rebuilt.split("\n\n")), Counter(theirs.split("\n\n"))
    if differing := sorted((dynamos - ours) + (ours - dynamos)):
        raise UncacheableTrace(
            BypassReason.UNPORTABLE_GUARD,
            f"{guards.label_of(differing[0])} is not built the same again",
        )
    if verdict != "True":
        raise UncacheableTrace(
            BypassReason.UNPORTABLE_GUARD, "its guards do not hold when they are built again"
        )


def _require_covered(frame: Frame, attempt: Attempt, validator: TraceValidator) -> None:
    """Each traced function is one that the validator describes, or is torch's or Python's."""
    description = validator.description
    for function in attempt.users_functions:
        if description.number_of(function) is None:
            raise UncacheableTrace(
                BypassReason.UNCOVERED_CODE, f"no guard leads to {function.__qualname__}"
            )
    unwatched = {"hash"} if attempt.calls_id else {"hash", "id"}
    for code in (frame.code, *attempt.users_codes):
        if code_digest(code) not in description.codes:
            raise UncacheableTrace(BypassReason.UNCOVERED_CODE, f"no guard leads to {code.co_name}")
        for name in unwatched.intersection(code.co_names):
            if description.number_of(getattr(builtins, name)) is not None:
                raise UncacheableTrace(
                    BypassReason.CONSTANT_RESULT, f"{code.co_name} may keep a result of {name}()"
                )


def _require_same_graph_key(
    keys: list[Key], seen: captured_graph.CapturedGraph, validator: TraceValidator
) -> None:
    """A reader compares the facts of the stand-in, so those must settle the graph's own."""
    for name, value in sorted({fact for key in keys for fact in key.facts.items()}):
        # What lies between a graph's parts, or inside it, follows from its code and its inputs.
        is_derived = name in validator.graph_facts and name.startswith(_SUBCLASS)
        is_derived |= seen.split is not None and name in (_SHARED_INPUTS, ddp_split.PART_FACT)
        is_settled = is_derived or name in (*_NOT_OF_THE_STAND_IN, *_SETTLED_BY_THE_RANK)
        if not is_settled and value != validator.graph_facts.get(name):
            raise UncacheableTrace(
                BypassReason.UNCACHED_GRAPH, f"the fact {name} depends on the graph itself"
            )
    described = {id(_innermost(obj)) for obj in validator.description.objects if _is_triton(obj)}
    if any(id(_innermost(kernel)) not in described for kernel in seen.kernels):
        raise UncacheableTrace(
            BypassReason.UNCOVERED_CODE, "no guard leads to one of its Triton kernels"
        )


def _is_triton(obj: object) -> bool:
    return str(type(obj).__module__).startswith("triton.")


def _innermost(kernel: Any) -> Any:
    """Dynamo makes autotuners of its own around the user's function."""
    return _innermost(kernel.fn) if _is_triton(kernel) and hasattr(kernel, "fn") else kernel
