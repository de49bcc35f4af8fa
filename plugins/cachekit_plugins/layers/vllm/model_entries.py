"""A compiled model as an entry: what it holds, and whether a stored one is right here."""

import contextlib
import inspect
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from cachekit import Entry, Files, Key, Lookup, Miss, digest
from cachekit_plugins.common import gpu_text
from cachekit_plugins.fingerprints import custom_ops, observation, tripwires
from cachekit_plugins.fingerprints.code_objects import code_digest
from cachekit_plugins.fingerprints.graph_facts import nodes_of
from cachekit_plugins.fingerprints.inventory import OP, Inventory
from cachekit_plugins.fingerprints.libraries import is_library
from cachekit_plugins.fingerprints.observation import UNACCOUNTED, Observation
from cachekit_plugins.fingerprints.unaccounted import Unaccounted
from cachekit_plugins.layers.graphs import audit_text
from cachekit_plugins.layers.graphs.graph_search import GPU_FILE
from cachekit_plugins.layers.vllm import model_gpu
from cachekit_plugins.layers.vllm.model_facts import ModelState, Traced
from cachekit_plugins.layers.vllm.tracing_notes import Compile

MODEL_FILE, CONDITIONS_FILE, GRAPHS_FILE = "model", "conditions.json", "graphs.txt"
# What Dynamo runs of these is taken on trust, since no model could be shared otherwise.
_TRUSTED_PACKAGES = ("vllm", "transformers")


class Call(NamedTuple):
    """The first call of a model. vLLM takes each argument that is no tensor for a constant."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def state(self, traced: Traced) -> ModelState:
        return ModelState(self.model, traced, model_gpu.index(), [self.args, self.kwargs])


class Draft(NamedTuple):
    """An entry without vLLM's own file."""

    key: Key
    files: dict[str, bytes]
    inputs: dict[str, str]


def draft(key: Key, call: Call, noted: Compile, observed: Observation) -> Draft:
    """It raises `Unaccounted` if a reader could not check all that the compile depends on."""
    if UNACCOUNTED in (foreign_code := observed.conditions()):
        raise Unaccounted(foreign_code[UNACCOUNTED])
    _require_all_traced(noted, observed)
    traced = Traced.of(noted)
    model, state, gpu = call.model, call.state(traced), model_gpu.index()
    _require_all_reached(noted, state)
    conditions = {"traced": traced, "state": state.summary(), "foreign code": foreign_code}
    conditions["operators"] = _operators(custom_ops.used_by(_nodes(model)), observed.inventory)
    files = {
        CONDITIONS_FILE: json.dumps(conditions).encode(),
        GRAPHS_FILE: "\n".join(lines_of(model, noted)).encode(),
    }
    inputs = {}
    if own_key := key_of_this_gpu(key):
        if why := _why_tied(model, noted, state, observed):
            key, inputs = own_key, {"tie to one GPU": f"GPU {gpu}, since {why}"}
        files[GPU_FILE] = str(gpu).encode()
    # Each edit of the model is a variant, so two releases do not displace each other.
    return Draft(key.for_guards(digest(files[CONDITIONS_FILE])), files, inputs)


def _nodes(model: Any) -> Iterator[Any]:
    return nodes_of(model.aot_compiled_fn._artifacts.compiled_fn.graph_module)


def _operators(names: Iterable[str], inventory: Inventory) -> dict[str, str | None]:
    """An operator's schema, tags and list of rules count even if no rule has run."""
    surfaces: dict[str, str | None] = dict.fromkeys(sorted(names))
    for name in surfaces:
        with contextlib.suppress(LookupError, Unaccounted):
            surfaces[name] = inventory.readings_of(OP + name)[0].surface
    return surfaces


def _require_all_traced(noted: Compile, observed: Observation) -> None:
    """Nothing tells what untraced code has read, unless the observation has followed it."""
    if noted.watch.is_blind:
        raise Unaccounted("it is compiled under a debugger and a profiler")
    for number, code in noted.watch.codes.items():
        module = noted.watch.modules[number]
        is_followed = tripwires.is_trampoline(code) or observed.has_seen(code)
        if module.partition(".")[0] not in _TRUSTED_PACKAGES and not is_followed:
            raise Unaccounted(f"Dynamo runs {module}.{code.co_name} without tracing it")


def _require_all_reached(noted: Compile, state: ModelState) -> None:
    """Traced code that the walk has not met may have read anything."""
    for code in noted.codes.values():
        module = inspect.getmodule(code)
        if module and not is_library(module.__name__) and code_digest(code) not in state.reached:
            raise Unaccounted(f"nothing in the model leads to {module.__name__}.{code.co_name}")


def _why_tied(model: Any, noted: Compile, state: ModelState, observed: Observation) -> str | None:
    if noted.way_to_the_gpu:
        return noted.way_to_the_gpu
    if state.way_to_the_gpu:
        return f"{state.way_to_the_gpu} may tell the index"
    if observed.may_have_asked_for_the_gpu():
        return "foreign code in its compile may have read the index"
    traced_graph = model.aot_compiled_fn._artifacts.compiled_fn
    return model_gpu.why_tied(traced_graph, [*noted.codes.values()], noted.lines, noted.graphs)


def lines_of(model: Any, noted: Compile) -> list[str]:
    """Its graphs, as the audit compares them."""
    lines = audit_text.lines_of("\n".join(node.format_node() or "" for node in _nodes(model)))
    lines += [line for graph in noted.graphs for line in audit_text.after_passes(graph)]
    return gpu_text.without_index("\n".join(lines), model_gpu.index()).splitlines()


def key_of_this_gpu(key: Key) -> Key | None:
    """A model that is tied to its GPU has a key of its own, since one key has few variants."""
    gpu = model_gpu.index()
    return None if gpu is None else replace(key, digest=digest(key.digest, f"GPU {gpu}"))


def find(lookup: Lookup, key: Key, call: Call, inventory: Inventory) -> Entry | None:
    changed: list[str] = []

    def accept(entry: Entry) -> bool:
        difference = first_difference(entry.files, call, inventory)
        changed.extend([difference] if difference else [])
        return not difference

    if lookup.find_variant(key, accept, fallback=key_of_this_gpu(key)) is None and changed:
        lookup.miss(Miss.CHANGED, changed[0])
    return lookup.entry


def first_difference(files: Files, call: Call, inventory: Inventory) -> str | None:
    stored = json.loads(files[CONDITIONS_FILE])
    try:
        state = call.state(Traced(*stored["traced"]))
        if difference := state.first_difference(stored["state"]):
            return difference
    except Unaccounted as error:
        return str(error)
    for name, surface in _operators(stored["operators"], inventory).items():
        if surface is None or surface != stored["operators"][name]:
            return OP + name
    foreign_code = stored["foreign code"]
    return observation.first_changed(foreign_code, inventory) if foreign_code else None


def file_for_this_gpu(files: Files) -> bytes:
    gpu = model_gpu.index()
    if gpu is None or (writers := int(files.get(GPU_FILE, gpu))) == gpu:
        return files[MODEL_FILE]
    return model_gpu.moved(files[MODEL_FILE], writers, gpu)
