"""Puts our facts into torch's own graph keys, so that torch's local files obey them too."""

import contextlib
import functools
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Any

from cachekit import (
    Cache,
    Event,
    Key,
    Layer,
    Miss,
    Patches,
    SeamMismatch,
    Seams,
    digest,
    digest_facts,
    provisional,
)
from cachekit_plugins.common import gpu_text, torch_names
from cachekit_plugins.common.context import setting
from cachekit_plugins.common.dynamo_frames import name_of_graph
from cachekit_plugins.common.graph_activity import GraphActivity
from cachekit_plugins.fingerprints import extensions, tripwires
from cachekit_plugins.fingerprints.gpu import CURRENT_DEVICE
from cachekit_plugins.fingerprints.graph_facts import (
    GraphSubject,
    inventory_of,
    nodes_of,
    only_gpu,
    values_of,
)
from cachekit_plugins.fingerprints.inventory import Inventory
from cachekit_plugins.fingerprints.node_metadata import ORIGINS
from cachekit_plugins.fingerprints.observation import Observation
from cachekit_plugins.fingerprints.unaccounted import RegisteredUnseen, Unaccounted
from cachekit_plugins.layers.graphs import any_gpu, graph_inputs
from cachekit_plugins.layers.graphs.graph_checks import guards_are_skipped
from cachekit_plugins.layers.graphs.graph_conditions import CompileStart

PATCHES = Patches()
_REMEMBERED_KEYS = 2000
_OF_A_REAL_KEY = "a"


@dataclass
class GraphRecord:
    """What is known of a graph whose key was made in this process."""

    facts: dict[str, str] | None  # This is None if they could not be gathered.
    start: CompileStart | None = None
    unaccounted: str = ""  # This names the code that could not be fingerprinted.
    # `inventory` keeps the graph alive, so it lasts only for the lookup. `observation` lasts from a
    # miss to the save.
    inventory: Callable[[], Inventory] | None = None
    observation: Observation | None = None
    # This counts the miss, which is put off while the compile may still turn out to be a bypass.
    count_miss: Callable[[], None] | None = None
    may_have_a_backward: bool = False  # If so, torch saves it only once that has run.
    is_bypassed: bool = False  # Its lookup has been counted as a bypass.
    unshared: str = ""  # This says why the finished graph cannot be shared.
    gpu: int | None = None  # Its key leaves out this index.
    means_the_current_gpu: bool = False
    asks_for_its_gpu: bool = False
    # These two correct the measured time to that of a cold compile, for kernels that hit and for
    # the precompiled header.
    spared_before: float = 0.0
    seconds_to_add: float = 0.0
    name: str = ""
    family: str = ""
    inputs: dict[str, str] = field(default_factory=dict)


_pending_record: ContextVar[GraphRecord | None] = ContextVar("cachekit_graph", default=None)
# torch's details of the latest key hold the graph, so they are dropped after the lookup.
_details: ContextVar[tuple[GraphRecord, Any] | None] = ContextVar(
    "cachekit_key_details", default=None
)
_one_compile: ContextVar[tuple[str, str, list[GraphRecord]] | None] = ContextVar(
    "cachekit_one_compile", default=None
)
_makes_a_key = ContextVar("cachekit_makes_a_key", default=False)
_left_out_gpu: ContextVar[int | None] = ContextVar("cachekit_left_out_gpu", default=None)


class _Records(dict[str, GraphRecord]):
    """The records by torch's key. A training graph is saved only at its first backward."""


@contextlib.contextmanager
def as_one_compile(model: Any) -> Iterator[list[GraphRecord]]:
    """Let like pieces of one model have one key, as torch gives them. Yield their records.

    No user's code changes in this block, so that holds also for pieces without facts. Where a
    piece's nodes come from counts by the names of all the model's modules.
    """
    modules = (f"{name} {type(module).__qualname__}" for name, module in model.named_modules())
    records: list[GraphRecord] = []
    with setting(_one_compile, (uuid.uuid4().hex, digest(*modules)[:16], records)):
        yield records


def key_for(cache: Cache, kind: str, torch_key: str) -> Key | None:
    """Return our key for torch's, or None for a graph whose facts could not be gathered.

    An FX key that an AOTAutograd entry names was not made here; the latter's key vouches for it.
    """
    record = record_of(cache, torch_key) or GraphRecord({}, name=torch_key)
    if record.facts is None:
        return None
    key = cache.make_key(kind, record.name, [any_gpu.for_any(torch_key)], record.facts)
    return replace(key, family=record.family)


def record_of(cache: Cache, torch_key: str) -> GraphRecord | None:
    """Return None if its compile began before the cache was turned on, or in another process."""
    return cache.state(_Records).get(torch_key)


def not_yet_looked_up() -> GraphRecord | None:
    latest = _details.get()
    return latest[0] if latest else None


def finish_lookup(cache: Cache, torch_key: str, *, missed: bool) -> None:
    """Only a miss pays for describing the key's inputs, which explain it and are stored."""
    record, latest = record_of(cache, torch_key), _details.get()
    if latest is not None and latest[0] is record:
        _details.set(None)
        latest[0].inventory = None
        if missed:
            with leaving_out(latest[0].gpu):
                latest[0].inputs = graph_inputs.key_inputs(latest[1], latest[0].gpu)


def leaving_out(gpu: int | None) -> contextlib.AbstractContextManager[Any]:
    """Keep this index out of what torch hashes for another use than a graph's key."""
    return setting(_left_out_gpu, gpu)


def _remember(cache: Cache, made_key: str) -> str:
    """Return the key that torch is to use."""
    records, record = cache.state(_Records), _pending_record.get() or GraphRecord(None)
    torch_key = any_gpu.appended(made_key, record.gpu)
    if len(records) >= _REMEMBERED_KEYS:
        records.pop(next(iter(records)), None)
    records.pop(torch_key, None)  # Inserted again, it is the last to be dropped.
    records[torch_key] = record
    cache.state(GraphActivity).latest_name = record.name
    _pending_record.set(None)
    return torch_key


def _gather(cache: Cache, kind: str, subject: GraphSubject, details: Any) -> GraphRecord:
    try:
        facts = cache.facts(kind, subject)
        given = (
            extensions.of_decompositions(details.aot_config.decompositions) if kind == "aot" else {}
        )
        inventory = functools.cache(lambda: inventory_of(kind, subject).with_roots(given))
        if given:
            facts |= inventory().only(given.__contains__).facts()
        # The GPU's index is appended only to the key of a graph, so any other use of torch's hash
        # must keep the index inside.
        gpu, means_the_current = _left_out_gpu.get(), False
        if _makes_a_key.get():
            gpu, means_the_current = only_gpu(subject)
        if gpu is not None:
            facts.pop(CURRENT_DEVICE, None)
            facts = {name: gpu_text.without_index(text, gpu) for name, text in facts.items()}
        start = CompileStart(cache, subject, is_backward=bool(details.fx_kwargs.get("is_backward")))
    except Exception as error:  # noqa: BLE001 - a miss, never a weaker key
        if isinstance(error, Unaccounted) and not isinstance(error, RegisteredUnseen):
            # There is no warning, since the next layer serves.
            return GraphRecord(None, unaccounted=str(error))
        provisional.reporter(cache).missing_facts(kind, error)
        return GraphRecord(None)
    if cache.signer:  # What an unsigned job compiled may hold kernels that it fetched.
        facts["signer"] = cache.signer
    if guards_are_skipped():
        facts["guards"] = "skipped"
    record = GraphRecord(facts, start, inventory=inventory, gpu=gpu)
    record.means_the_current_gpu = means_the_current
    record.may_have_a_backward = kind == "aot" and any(
        getattr(value, "requires_grad", False)
        for value in values_of((), list(nodes_of(subject.graph_module)))
    )
    return record


@PATCHES.wrap("torch._inductor.codecache:FxGraphHashDetails.__init__")
def _init_details(
    cache: Cache,
    codecache: ModuleType,
    original: Any,
    self: Any,
    gm: Any,
    example_inputs: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Adds our facts to torch's key."""
    original(self, gm, example_inputs, *args, **kwargs)
    kind = "fx" if type(self) is codecache.FxGraphHashDetails else "aot"
    record = _gather(cache, kind, GraphSubject(gm, example_inputs), self)
    # Without facts, the key is made unique, so that torch can still save and load the graph.
    unique, origins, records = _one_compile.get() or (uuid.uuid4().hex, "", [])
    if origins and record.facts and ORIGINS in record.facts:
        record.facts[ORIGINS] = origins
    records.append(record)
    self.cachekit_facts = unique if record.facts is None else digest_facts(record.facts)
    _drop_what_only_locates(self)
    if record.gpu is not None:
        vars(self).pop("default_cuda_device_index", None)
    if earlier := _details.get():  # Its key was made, and never looked up.
        earlier[0].inventory = None
    _details.set((record, self))
    _pending_record.set(record)
    with cache.suppress_errors(kind, "describe a graph"):
        record.name = name_of_graph(bool(self.fx_kwargs.get("is_backward")))
        record.family = graph_inputs.family_of(gm)


@PATCHES.wrap("torch._inductor.codecache:FxGraphCache.prepare_key")
def _prepare_key(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Files those facts under the FX key, or counts that torch makes none."""
    # The `uuid` of a pass may hash its bytecode.
    with tripwires.lifted(), setting(_makes_a_key, True):
        key_info, cache_info = original(*args, **kwargs)
    if key_info is None:
        _count_uncacheable(cache, "fx", cache_info.get("cache_bypass_reason", ""))
    else:
        key_info = (_remember(cache, key_info[0]), *key_info[1:])
    return key_info, cache_info


@PATCHES.wrap("torch._inductor.codecache:FxGraphCachePickler.dumps")
def _dumps(original: Any, self: Any, obj: Any) -> Any:
    """Keeps the order of imports, and the index of a graph's only GPU, out of the key."""
    # pickle would name the first module that has imported torch, which differs between jobs.
    self.dispatch_table[sys.modules["torch"].memory_format] = lambda it: (str, (str(it),))
    latest = _details.get()
    gpu = latest[0].gpu if latest and latest[1] is obj else _left_out_gpu.get()
    if gpu is None:
        return original(self, obj)
    return any_gpu.pickled_without(gpu, self, lambda: original(self, obj))


@PATCHES.wrap(
    "torch._functorch._aot_autograd.autograd_cache:autograd_cache_key",
    upstream="https://github.com/pytorch/pytorch/issues/191323",
)
def _autograd_cache_key(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Files the facts under AOTAutograd's key, and shares no key that torch has made up."""
    _pending_record.set(None)
    try:
        with tripwires.lifted(), setting(_makes_a_key, True):
            result = original(*args, **kwargs)
    except Exception as error:
        _count_uncacheable(cache, "aot", str(error))
        raise
    key, *rest = result
    if not key.startswith(_OF_A_REAL_KEY):
        # torch has drawn it from `random`, and jobs that seed that alike would draw the same.
        key = f"{key}.{uuid.uuid4().hex}"
        _pending_record.set(GraphRecord(None, unaccounted="torch has made up a random key"))
    return (_remember(cache, key), *rest)


def _drop_what_only_locates(details: Any) -> None:
    """Where the compiler is and how the cache was turned on say nothing about the graph."""
    config = getattr(details, "inductor_config", None)
    if isinstance(config, dict):
        details.inductor_config = {name: v for name, v in config.items() if name != "cpp.cxx"}
    pickled = getattr(details, "autograd_config", None)
    if isinstance(pickled, bytes):
        settings = pickle.loads(pickled)  # torch pickled it a moment ago, in this process.
        settings.pop("enable_remote_autograd_cache", None)
        details.autograd_config = settings


def _count_uncacheable(cache: Cache, kind: str, why: str) -> None:
    cache.emit(Event("miss", kind, reason=Miss.UNCACHEABLE.value, detail=why[:500]))


def _require_names(cache: Cache, module: ModuleType, seams: Seams) -> None:
    torch_names.require(module.__name__)


def _require_one_key(cache: Cache, module: ModuleType, seams: Seams) -> None:
    if not issubclass(module.AOTAutogradCacheDetails, module.FxGraphHashDetails):
        raise SeamMismatch("AOTAutograd's key no longer builds on the FX key")


_CHECKS = dict.fromkeys(torch_names.MODULES, _require_names)
_CHECKS["torch._functorch._aot_autograd.autograd_cache"] = _require_one_key
LAYER = Layer("graph_keys", _CHECKS, patches=PATCHES, needs=("inventory",))
