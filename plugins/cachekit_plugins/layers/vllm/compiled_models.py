"""vLLM's compiled models, each of which it saves as one file for each rank."""

import contextlib
import functools
import os
import time
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from cachekit import (
    Cache,
    Event,
    Key,
    Layer,
    Lookup,
    Miss,
    Seams,
    Stage,
    digest,
    digest_facts,
    provisional,
)
from cachekit.provisional import INPUTS_FILE, inputs_file
from cachekit_plugins.common import folders, switches
from cachekit_plugins.fingerprints.graph_facts import nodes_of
from cachekit_plugins.fingerprints.inventory import Inventory
from cachekit_plugins.fingerprints.observation import Observation
from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.layers.graphs import audit, audit_text, graph_keys
from cachekit_plugins.layers.safety import foreign_code, rank_sync
from cachekit_plugins.layers.vllm import model_entries, model_info, process_facts, release
from cachekit_plugins.layers.vllm.model_entries import CONDITIONS_FILE, GRAPHS_FILE, MODEL_FILE


@dataclass
class _Compile:
    """What is noted while vLLM compiles one model."""

    codes: list[types.CodeType] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)  # These show its graphs, for the audit.


_compiling: ContextVar[_Compile | None] = ContextVar("cachekit_vllm", default=None)


class _Slot(NamedTuple):
    """Where one compiled model belongs, in the store and on this disk."""

    key: Key
    inputs: dict[str, str]
    path: str
    inventory: Inventory
    audited: tuple[Key, list[str]] | None = None  # It would have been served, with these graphs.


class _State:
    """What passes between vLLM's steps: making the hash, trying to load, and compiling."""

    def __init__(self) -> None:
        self.facts: dict[str, str] | None = None
        self.missed: dict[int, _Slot] = {}  # By the id of the model.


def _slot_of(cache: Cache, model: Any, path: str) -> _Slot | None:
    facts = cache.state(_State).facts
    if facts is None or switches.caches_disabled():
        return None
    vllms_hash, rank = Path(path).parts[-3:-1]
    classes = sorted({type(module).__qualname__ for module in model.modules()})
    inputs = {"vLLM's settings": vllms_hash[:12], "vLLM's rank": rank, "modules": " ".join(classes)}
    name = type(model).__name__
    key = cache.make_key("vllm", name, [vllms_hash, digest_facts(facts | inputs)], facts)
    inventory = process_facts.inventory_of(model.vllm_config)
    return _Slot(replace(key, family=digest(name, rank)[:16]), inputs, path, inventory)


def _is_audited(cache: Cache, model: Any) -> bool:
    # A rank that audits alone would wait for the others in the collective of that pass.
    is_alone = cache.settings.audit < 1 and process_facts.fuses_all_reduce(model.vllm_config)
    return audit.is_wanted(cache) and not is_alone


@contextlib.contextmanager
def _watched(slot: _Slot) -> Iterator[tuple[_Compile, Observation]]:
    observation = Observation(slot.inventory, is_traced=True)
    reset = _compiling.set(noted := _Compile())
    try:
        # vLLM cuts a model at each attention, and compiles the pieces with one key only once.
        with foreign_code.stage(), graph_keys.as_one_compile() as records:
            foreign_code.observe(observation)
            yield noted, observation
    finally:
        _compiling.reset(reset)
    for record in records:
        if record.facts is None:
            observation.refuse(record.unaccounted or "what a graph depends on was not found out")


def _compile_and_store(
    cache: Cache, compile_model: Callable[[], Any], model: Any, slot: _Slot
) -> Any:
    started, name = time.monotonic(), slot.key.name
    with _watched(slot) as (noted, observation):
        model.aot_compiled_fn = compile_model()
    conditions = None
    with cache.suppress_errors("vllm", "store a compiled model"):
        traced = nodes_of(model.aot_compiled_fn._artifacts.compiled_fn.graph_module)
        noted.lines[:0] = audit_text.lines_of("\n".join(it.format_node() or "" for it in traced))
        try:
            conditions = model_entries.conditions_of(model, noted.codes, observation.conditions())
        except Unaccounted as error:
            reason = Miss.UNACCOUNTED_CODE.value
            cache.emit(Event("skip", "vllm", str(slot.key), name, reason, str(error)))
            provisional.record_miss(cache, name, reason, str(error))
    Path(slot.path).unlink(missing_ok=True)  # If vLLM cannot save, a stale file must not go up.
    model.save_aot_compiled_function()
    if slot.audited:
        _finish_audit(cache, *slot.audited, noted.lines)
    elif conditions:
        files = {
            CONDITIONS_FILE: conditions,
            GRAPHS_FILE: "\n".join(noted.lines).encode(),
            INPUTS_FILE: inputs_file(slot.inputs),
        }
        cache.save(
            model_entries.variant(slot.key, conditions),
            lambda: folders.read_files({MODEL_FILE: slot.path}) | files,
            time.monotonic() - started,
        )
    return model.aot_compiled_fn


def _finish_audit(cache: Cache, key: Key, stored: list[str], fresh: list[str]) -> None:
    if difference := audit_text.first_differences(stored, fresh):
        cache.withdraw(key)
        audit.report(cache, "vllm", key.name, difference)
    else:
        cache.touch(key)


def _attach_hash(cache: Cache, caching: ModuleType, seams: Seams) -> None:
    release.require_known()
    state = cache.state(_State)

    # With our facts in vLLM's own hash, its files on this disk obey them too.
    def hash_factors(original: Any, vllm_config: Any) -> list[str]:
        try:
            state.facts = process_facts.of_process(cache, vllm_config)
        except Exception as error:  # noqa: BLE001 - a miss, never a weaker key
            state.facts = None
            provisional.report_missing_facts(cache, "vllm", error)
        return [*original(vllm_config), digest_facts(state.facts or {"signer": cache.signer})]

    seams.wrap(caching, "aot_compile_hash_factors", hash_factors)


def _attach_models(cache: Cache, decorators: ModuleType, seams: Seams) -> None:
    import torch._dynamo.package
    import torch._inductor.output_code

    release.require_known()
    missed, stock_load = cache.state(_State).missed, decorators._try_load_aot_compiled_fn

    def restore(lookup: Lookup, model: Any, slot: _Slot) -> Any:
        """The entry's seal has been checked. Only now does it go where vLLM unpickles it."""
        assert lookup.entry
        # Under a name of its own, the file is never taken for one that vLLM has checked itself.
        path = f"{slot.path}.{os.getpid()}.fetched"
        try:
            folders.write_file(path, lookup.entry.files[MODEL_FILE])
            loaded = stock_load(model, path)
        finally:
            Path(path).unlink(missing_ok=True)
        if loaded is None:
            lookup.reject(Miss.UNLOADABLE, "vLLM did not load it")
        return loaded

    def try_load(original: Any, model: Any, aot_compilation_path: str) -> Any:
        with cache.suppress_errors("vllm", "look for a compiled model"):
            if slot := _slot_of(cache, model, aot_compilation_path):
                # vLLM would take its own file without our checks. Our copies serve on this disk.
                aot_compilation_path = f"{aot_compilation_path}.unchecked"
                with cache.lookup("vllm") as lookup:
                    lookup.key_inputs = slot.inputs.copy
                    found = model_entries.find(lookup, slot.key, model, slot.inventory)
                    if found and lookup.key and _is_audited(cache, model):
                        lines = found.files[GRAPHS_FILE].decode().splitlines()
                        slot, lookup.key_inputs = slot._replace(audited=(lookup.key, lines)), None
                        lookup.miss(Miss.AUDITED)
                    elif found and (loaded := restore(lookup, model, slot)):
                        return loaded
                missed[id(model)] = slot
        return original(model, aot_compilation_path)

    def wait_for_a_replica(model: Any, slot: _Slot) -> Any:
        with cache.lookup("vllm") as lookup:
            look = functools.partial(model_entries.find, lookup, slot.key, model, slot.inventory)
            cache.leases.wait_or_acquire(slot.key, look, stage=Stage.TRACING, holders=2)
            loaded = restore(lookup, model, slot) if lookup.entry else None
            lookup.reason = None  # The miss has been counted.
            return loaded

    def aot_compile(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        compile_model = functools.partial(original, self, *args, **kwargs)
        if (slot := missed.pop(id(self), None)) is None:
            with foreign_code.stage(), graph_keys.as_one_compile():
                return compile_model()
        with cache.leases.scope():
            is_alone = slot.audited or rank_sync.waiting_could_hang()
            if (compiled := None if is_alone else wait_for_a_replica(self, slot)) is None:
                if not slot.audited:
                    provisional.require_warm(cache, slot.key, slot.inputs)
                compiled = _compile_and_store(cache, compile_model, self, slot)
        self.was_aot_compile_fn_loaded_from_disk = True  # So vLLM does not save it a second time.
        return compiled

    def post_compile(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if noted := _compiling.get():
            noted.lines += audit_text.after_passes(self)
        return original(self, *args, **kwargs)

    def add_code(original: Any, self: Any, code: types.CodeType) -> None:
        if noted := _compiling.get():
            noted.codes.append(code)
        original(self, code)

    seams.wrap(decorators, "_try_load_aot_compiled_fn", try_load)
    seams.wrap(decorators.TorchCompileWithNoGuardsWrapper, "aot_compile", aot_compile)
    seams.wrap(torch._dynamo.package.SourceInfo, "add_code", add_code)
    seams.wrap(torch._inductor.output_code.CompiledFxGraph, "post_compile", post_compile)


LAYER = Layer(
    "vllm",
    {
        "vllm.model_executor.models.registry": model_info.attach,
        "vllm.compilation.caching": _attach_hash,
        "vllm.compilation.decorators": _attach_models,
    },
    needs=("graph_keys", "privacy", "bundles"),
)
