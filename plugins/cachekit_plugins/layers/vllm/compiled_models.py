"""vLLM's compiled models, each of which it saves as one file for each rank."""

import contextlib
import copy
import functools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from cachekit import (
    Cache,
    CachekitError,
    Event,
    Key,
    Kind,
    Layer,
    Lookup,
    Miss,
    Patches,
    Refused,
    Seams,
    Snapshot,
    Stage,
    digest,
    digest_facts,
    provisional,
)
from cachekit.provisional import messages
from cachekit_plugins.common import auditing, folders, switches
from cachekit_plugins.fingerprints.inventory import Inventory
from cachekit_plugins.fingerprints.observation import Observation
from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.layers.graphs import audit, audit_text, graph_keys
from cachekit_plugins.layers.safety import foreign_code, rank_reads, rank_sync
from cachekit_plugins.layers.vllm import (
    live_values,
    model_entries,
    model_info,
    process_facts,
    release,
    tracing_notes,
    transformers_backend,
)
from cachekit_plugins.layers.vllm.model_entries import GRAPHS_FILE, MODEL_FILE, Call
from cachekit_plugins.layers.vllm.tracing_notes import Compile

PATCHES = Patches()
MODEL = Kind("vllm", ("aot_graph",), Stage.TRACING, rank_sync.may_wait)


class _Target(NamedTuple):
    """Where one compiled model belongs, in the store and on this disk."""

    key: Key
    inputs: dict[str, str]
    path: str
    inventory: Inventory
    call: Call
    audited: tuple[Key, list[str]] | None = None  # It would have been served, with these graphs.


class _State:
    """What passes between vLLM's steps: making the hash, trying to load, and compiling."""

    stock_load: Callable[[Any, str], Any]

    def __init__(self) -> None:
        self.facts: dict[str, str] | None = None
        self.missed: dict[int, _Target] = {}  # By the id of the model.


def _target_of(cache: Cache, model: Any, path: str) -> _Target | None:
    facts = cache.state(_State).facts
    if facts is None or switches.caches_disabled():
        return None
    # Replicas of a dense model have the same hash and rank. Those that split their experts differ
    # in their process groups.
    vllms_hash, rank = Path(path).parts[-3], str(model.vllm_config.parallel_config.rank)
    classes = sorted({type(module).__qualname__ for module in model.modules()})
    inputs = {"vLLM's settings": vllms_hash[:12], "vLLM's rank": rank, "modules": " ".join(classes)}
    name = type(model).__name__
    key = cache.make_key("vllm", name, [vllms_hash, digest_facts(facts | inputs)], facts)
    inventory = process_facts.inventory_of(model.vllm_config)
    return _Target(
        replace(key, family=digest(name, rank)[:16]), inputs, path, inventory, _call_of(model)
    )


def _call_of(model: Any) -> Call:
    """vLLM looks for its file in the model's `__call__`, and passes no argument of that on."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "__call__" and frame.f_locals.get("self") is model:
            call = Call(model, frame.f_locals["args"], frame.f_locals["kwargs"])
            _mark_dynamic_sizes(call, frame.f_locals)
            return call
    raise LookupError("the model's arguments were not found")


def _mark_dynamic_sizes(call: Call, of_vllm: Mapping[str, Any]) -> None:
    """vLLM does this only after a miss, and a reader must have the same marks as the writer."""
    of_vllm["_mark_dynamic_inputs"](call.model, of_vllm["ds_type"], *call.args, **call.kwargs)
    context = sys.modules["vllm.forward_context"]._forward_context
    if context is not None and context.is_padding is not None:
        sys.modules["torch"]._dynamo.mark_dynamic(context.is_padding, 0)


def _is_audited(cache: Cache, model: Any) -> bool:
    # A rank that audits alone would wait for the others in the collective of that pass.
    is_alone = cache.settings.audit < 1 and process_facts.fuses_all_reduce(model.vllm_config)
    return audit.is_wanted(cache) and not is_alone


@contextlib.contextmanager
def _watched(target: _Target, model: Any) -> Iterator[tuple[Compile, Observation]]:
    observation = Observation(target.inventory, is_traced=True)
    noted = Compile()
    # vLLM cuts a model at each attention, and compiles the pieces with one key only once.
    in_pieces = graph_keys.as_one_compile(model)
    with tracing_notes.taken(noted), foreign_code.stage(), in_pieces as records:
        foreign_code.observe(observation)
        yield noted, observation
    for record in records:
        if record.facts is None:
            observation.refuse(record.unaccounted or "what a graph depends on was not found out")


def _compile_and_store(
    cache: Cache, compile_model: Callable[[], Any], model: Any, target: _Target
) -> Any:
    started = time.monotonic()
    with _watched(target, model) as (noted, observation):
        model.aot_compiled_fn = compile_model()
    draft = None
    with cache.suppress_errors("vllm", "store a compiled model"):
        try:
            draft = model_entries.draft(target.key, target.call, noted, observation)
        except Unaccounted as error:
            key, why = target.key, Miss.UNACCOUNTED_CODE.value
            cache.emit(Event("skip", "vllm", str(key), key.name, why, str(error)), explain=True)
    Path(target.path).unlink(missing_ok=True)  # If vLLM cannot save, a stale file must not go up.
    with live_values.of(model):
        model.save_aot_compiled_function()
    if target.audited:
        with cache.suppress_errors("vllm", "audit a compiled model"):
            _finish_audit(cache, *target.audited, model_entries.lines_of(model, noted))
    elif draft:
        snapshot = functools.partial(_snapshot, target, draft)
        cache.save(draft.key, snapshot, time.monotonic() - started)
    return model.aot_compiled_fn


def _snapshot(target: _Target, draft: model_entries.Draft) -> Snapshot:
    if not os.path.exists(target.path):
        raise Refused("vLLM could not save the model, and its log says why")
    files = folders.read_files({MODEL_FILE: target.path}) | draft.files
    live_values.require_no_tensor(files[MODEL_FILE])
    return Snapshot(files, {}, target.inputs | draft.inputs)


def _finish_audit(cache: Cache, key: Key, stored: list[str], fresh: list[str]) -> None:
    if difference := audit_text.first_differences(stored, fresh):
        cache.withdraw(key)
        auditing.report(cache, "vllm", key.name, difference)
    else:
        cache.touch(key)


@PATCHES.wrap("vllm.compilation.caching:aot_compile_hash_factors")
def _hash_factors(cache: Cache, original: Any, vllm_config: Any) -> list[str]:
    """Adds our facts to vLLM's own hash, so that its files on this disk obey them too."""
    state = cache.state(_State)
    try:
        state.facts = process_facts.of_process(cache, vllm_config)
    except Exception as error:  # noqa: BLE001 - a miss, never a weaker key
        state.facts = None
        provisional.reporter(cache).missing_facts("vllm", error)
    # The model's path is left out of vLLM's hash only where our own checks of the model replace it.
    hashed = vllm_config if state.facts is None else _without_the_models_path(vllm_config)
    return [*original(hashed), digest_facts(state.facts or {"signer": cache.signer})]


def _without_the_models_path(vllm_config: Any) -> Any:
    """The hash still has the model's config, and no weight is in a compiled model."""
    if vllm_config.model_config is None:
        return vllm_config
    config, model = copy.copy(vllm_config), copy.copy(vllm_config.model_config)
    vars(model).update(model="", model_weights="")
    vars(config).update(model_config=model)
    return config


def _restore(cache: Cache, lookup: Lookup, model: Any, target: _Target) -> Any:
    """The entry's seal has been checked. Only now does it go where vLLM unpickles it."""
    assert lookup.entry
    # Under a name of its own, the file is never taken for one that vLLM has checked itself.
    path = f"{target.path}.{os.getpid()}.fetched"
    try:
        folders.write_file(path, model_entries.file_for_this_gpu(lookup.entry.files))
        # What torch adds to its own tables as it loads is no patch of the program's.
        with live_values.of(model), foreign_code.stage():
            loaded = cache.state(_State).stock_load(model, path)
    except Exception as error:  # noqa: BLE001 - the model is compiled instead
        lookup.reject(Miss.UNLOADABLE, error)
        return None
    finally:
        Path(path).unlink(missing_ok=True)
    if loaded is None:
        lookup.reject(Miss.UNLOADABLE, "vLLM did not load it")
    return loaded


@PATCHES.wrap("vllm.compilation.decorators:_try_load_aot_compiled_fn")
def _try_load(cache: Cache, original: Any, model: Any, aot_compilation_path: str) -> Any:
    """Serves a compiled model, and keeps vLLM from its own unchecked file."""
    with cache.suppress_errors("vllm", "look for a compiled model"):
        if target := _target_of(cache, model, aot_compilation_path):
            # vLLM would take its own file without our checks. Our copies serve on this disk.
            aot_compilation_path = f"{aot_compilation_path}.unchecked"
            with cache.lookup("vllm") as lookup:
                lookup.key_inputs = target.inputs.copy
                found = model_entries.find(lookup, target.key, target.call, target.inventory)
                if found and lookup.key and _is_audited(cache, model):
                    lines = found.files[GRAPHS_FILE].decode().splitlines()
                    target, lookup.key_inputs = target._replace(audited=(lookup.key, lines)), None
                    lookup.miss(Miss.AUDITED)
                elif found and (loaded := _restore(cache, lookup, model, target)):
                    return loaded
            cache.state(_State).missed[id(model)] = target
    return original(model, aot_compilation_path)


def _wait_for_a_replica(cache: Cache, model: Any, target: _Target) -> Any:
    with cache.lookup("vllm") as lookup:
        look = functools.partial(
            model_entries.find, lookup, target.key, target.call, target.inventory
        )
        lookup.find_or_lease(target.key, look)
        lookup.defer_miss()  # It has been counted.
        return _restore(cache, lookup, model, target) if lookup.entry else None


@PATCHES.wrap("vllm.compilation.decorators:TorchCompileWithNoGuardsWrapper.aot_compile")
def _aot_compile(cache: Cache, original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Lets one replica compile the model, and stores it."""
    try:
        return _compile_once(cache, functools.partial(original, self, *args, **kwargs), self)
    except Exception as error:
        if isinstance(error, CachekitError) or not transformers_backend.is_ours(self):
            raise
        text = f"{type(self).__name__} is not cached, as it cannot be compiled ahead of time"
        cache.report_fault("vllm ahead of time", "vllm", f"{text}: {messages.error_text(error)}.")
    self.was_aot_compile_fn_loaded_from_disk = True  # So vLLM does not try to save it.
    return transformers_backend.compile_as_stock(self, args, kwargs)


def _compile_once(cache: Cache, compile_model: Callable[[], Any], model: Any) -> Any:
    if (target := cache.state(_State).missed.pop(id(model), None)) is None:
        with foreign_code.stage(), graph_keys.as_one_compile(model):
            return compile_model()
    # A pass may run a collective as it is set up. The ranks that it needs must then stop waiting.
    with cache.gate.enforced(), cache.leases.scope(), rank_reads.watching(cache):
        if target.audited or (compiled := _wait_for_a_replica(cache, model, target)) is None:
            cache.gate.begin_work(target.key.name, "vllm")
            compiled = _compile_and_store(cache, compile_model, model, target)
    model.was_aot_compile_fn_loaded_from_disk = True  # So vLLM does not save it a second time.
    return compiled


@PATCHES.wrap("vllm.compilation.backends:CompilerManager.load")
def _load_piece(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Keeps vLLM's own unchecked pieces out of a model that is about to be stored."""
    return None if tracing_notes.current.get() else original(*args, **kwargs)


def _attach_models(cache: Cache, decorators: ModuleType, seams: Seams) -> None:
    release.require_known()
    cache.state(_State).stock_load = decorators._try_load_aot_compiled_fn
    tracing_notes.PATCHES.attach(cache, seams)
    live_values.PATCHES.attach(cache, seams)


PATCHES += model_info.PATCHES
PATCHES += transformers_backend.PATCHES
_SET_UP = {patch.module: lambda *_: release.require_known() for patch in PATCHES}
LAYER = Layer(
    "vllm",
    {**_SET_UP, "vllm.compilation.decorators": _attach_models},
    patches=PATCHES,
    kinds=[MODEL, model_info.INFO],
    needs=("graph_keys", "privacy", "bundles", "rank_reads"),
)
