"""vLLM's compiled models, each of which it saves as one file for each rank."""

import json
import os
import time
import types
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from cachekit import (
    Cache,
    Entry,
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
from cachekit_plugins.layers.graphs import graph_keys
from cachekit_plugins.layers.safety import rank_sync
from cachekit_plugins.layers.vllm import model_facts, model_info, release

_MODEL_FILE, _SOURCES_FILE = "model", "sources.json"

_traced_codes: ContextVar[list[types.CodeType] | None] = ContextVar("cachekit_vllm", default=None)


class _Slot(NamedTuple):
    """Where one compiled model belongs, in the store and on this disk."""

    key: Key
    inputs: dict[str, str]
    path: str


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
    inputs = {
        "vLLM's settings": vllms_hash[:12],
        "vLLM's rank": rank,
        **model_facts.of_model(model),
    }
    name = type(model).__name__
    key = cache.make_key("vllm", name, [vllms_hash, digest_facts(facts | inputs)], facts)
    return _Slot(replace(key, family=digest(name, rank)[:16]), inputs, path)


def _find(lookup: Lookup, key: Key) -> Entry | None:
    """Each edit of the model's source is a variant, so two releases do not displace each other."""
    changed: list[str] = []

    def accept(entry: Entry) -> bool:
        stored = json.loads(entry.files[_SOURCES_FILE])
        live = model_facts.of_sources(stored["mentions"])
        differing = [name for name, text in stored["digests"].items() if live[name] != text]
        changed.extend(differing)
        return not differing

    if lookup.find_variant(key, accept) is None and changed:
        lookup.miss(Miss.CHANGED, changed[0])
    return lookup.entry


def _attach_hash(cache: Cache, caching: ModuleType, seams: Seams) -> None:
    release.require_known()
    state = cache.state(_State)

    # With our facts in vLLM's own hash, its files on this disk obey them too.
    def hash_factors(original: Any, vllm_config: Any) -> list[str]:
        try:
            state.facts = model_facts.of_process(cache)
        except Exception as error:  # noqa: BLE001 - a miss, never a weaker key
            state.facts = None
            provisional.report_missing_facts(cache, "vllm", error)
        return [*original(vllm_config), digest_facts(state.facts or {"signer": cache.signer})]

    seams.wrap(caching, "aot_compile_hash_factors", hash_factors)


def _attach_models(cache: Cache, decorators: ModuleType, seams: Seams) -> None:
    import torch._dynamo.package

    release.require_known()
    missed, stock_load = cache.state(_State).missed, decorators._try_load_aot_compiled_fn

    def restore(lookup: Lookup, model: Any, slot: _Slot) -> Any:
        """The entry's seal has been checked. Only now does it go where vLLM unpickles it."""
        assert lookup.entry
        # Under a name of its own, the file is never taken for one that vLLM has checked itself.
        path = f"{slot.path}.{os.getpid()}.fetched"
        try:
            folders.write_file(path, lookup.entry.files[_MODEL_FILE])
            loaded = stock_load(model, path)
        finally:
            Path(path).unlink(missing_ok=True)
        if loaded is None:
            lookup.reject(Miss.UNLOADABLE, "vLLM did not load it")
        return loaded

    def try_load(original: Any, model: Any, aot_compilation_path: str) -> Any:
        with cache.suppress_errors("vllm", "look for a compiled model"):
            if slot := _slot_of(cache, model, aot_compilation_path):
                with cache.lookup("vllm") as lookup:
                    lookup.key_inputs = lambda: slot.inputs
                    if _find(lookup, slot.key) and (loaded := restore(lookup, model, slot)):
                        return loaded
                missed[id(model)] = slot
        return original(model, aot_compilation_path)

    def wait_for_a_replica(model: Any, slot: _Slot) -> Any:
        with cache.lookup("vllm") as lookup:
            cache.leases.wait_or_acquire(
                slot.key, lambda: _find(lookup, slot.key), stage=Stage.TRACING, holders=2
            )
            loaded = restore(lookup, model, slot) if lookup.entry else None
            lookup.reason = None  # The miss has been counted.
            return loaded

    def compile_and_store(compile_model: Any, model: Any, slot: _Slot) -> Any:
        provisional.require_warm(cache, slot.key, slot.inputs)
        started, codes = time.monotonic(), list[types.CodeType]()
        reset = _traced_codes.set(codes)
        try:
            model.aot_compiled_fn = compile_model()
        finally:
            _traced_codes.reset(reset)
        Path(slot.path).unlink(missing_ok=True)  # If vLLM cannot save, a stale file must not go up.
        model.save_aot_compiled_function()
        with cache.suppress_errors("vllm", "store a compiled model"):
            mentions = model_facts.mentions_of(codes)
            digests = model_facts.of_sources(mentions)
            files = folders.read_files({_MODEL_FILE: slot.path}) | {
                _SOURCES_FILE: json.dumps({"mentions": mentions, "digests": digests}).encode(),
                INPUTS_FILE: inputs_file(slot.inputs),
            }
            variant = slot.key.for_guards(digest_facts(digests))
            cache.save(variant, lambda: files, time.monotonic() - started)
        return model.aot_compiled_fn

    def aot_compile(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        slot = missed.pop(id(self), None)

        def compile_model() -> Any:
            # vLLM cuts a model at each attention, and compiles the pieces with one key only once.
            with graph_keys.as_one_compile():
                return original(self, *args, **kwargs)

        if slot is None:
            return compile_model()
        with cache.leases.scope():
            compiled = None if rank_sync.waiting_could_hang() else wait_for_a_replica(self, slot)
            compiled = compiled or compile_and_store(compile_model, self, slot)
        self.was_aot_compile_fn_loaded_from_disk = True  # So vLLM does not save it a second time.
        return compiled

    def add_code(original: Any, self: Any, code: types.CodeType) -> None:
        if (codes := _traced_codes.get()) is not None:
            codes.append(code)
        original(self, code)

    seams.wrap(decorators, "_try_load_aot_compiled_fn", try_load)
    seams.wrap(decorators.TorchCompileWithNoGuardsWrapper, "aot_compile", aot_compile)
    seams.wrap(torch._dynamo.package.SourceInfo, "add_code", add_code)


LAYER = Layer(
    "vllm",
    {
        "vllm.model_executor.models.registry": model_info.attach,
        "vllm.compilation.caching": _attach_hash,
        "vllm.compilation.decorators": _attach_models,
    },
    needs=("graph_keys", "privacy", "bundles"),
)
