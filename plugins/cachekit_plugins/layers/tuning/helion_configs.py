"""The winners of Helion's searches.

Helion's remote hook is asked only if the user picks its cache class, never for a list of `configs`,
and with a key that has the kernel's own source and nothing that it calls. So the search is wrapped.
"""

import importlib.metadata
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from cachekit import Cache, Event, Files, Layer, Miss, Refused, Seams, Stage, provisional
from cachekit_plugins.common import context, releases
from cachekit_plugins.layers.tuning import measurements

# Its search builds and tunes Triton kernels, which take leases of their own.
WINNER = measurements.kind("helion", Stage.CHOOSING, "torch", "triton", "gpu", is_long=True)
_SEARCH, _CACHE = "helion.autotuner.base_search", "helion.autotuner.base_cache"
_WITHOUT_EFFECT = (
    *("autotune_log", "autotune_progress_bar", "autotune_precompile", "autotune_random_seed"),
    *("autotune_cache", "autotuner_fn", "print_", "output_origin_lines", "ignore_warnings"),
)
_is_searching = ContextVar("cachekit_helion", default=False)


def _require_known(cache: Cache, module: ModuleType, seams: Seams) -> None:
    releases.require_known("helion", importlib.metadata.version("helion"), ["1.5"])


LAYER = Layer("helion", {_SEARCH: _require_known}, kinds=[WINNER], enforces_gate=True)


def _identify(search: Any) -> Iterator[str]:
    from torch.utils._pytree import tree_leaves

    kernel, is_tensor = search.kernel, sys.modules["torch"].is_tensor
    yield from (sys.modules[_CACHE].helion_key(), type(search).__qualname__)
    yield repr([search._algorithm_cache_policy(), getattr(search, "configs", None)])
    yield kernel.to_code(kernel.config_spec.default_config(), output_origin_lines=False)
    for value in tree_leaves(list(search.args)):
        if is_tensor(value):
            yield f"{value.dtype} {tuple(value.shape)} {value.stride()}"
        elif isinstance(value, int):
            yield repr(value)
    for name, value in sorted(vars(search.settings).items()):
        if not name.startswith(("_", *_WITHOUT_EFFECT)):
            yield f"{name} {inspect.getsource(value) if inspect.isfunction(value) else value!r}"


def _serve(cache: Cache, search: Any, run: Callable[[], Any], *, is_forced: bool) -> Any:
    def restore(files: Files) -> Any:
        config = sys.modules["helion"].Config.from_json(measurements.decode(files))
        if search._apply_config_filter([config])[0] != [config]:
            raise Refused("the kernel's filter does not pass the stored configuration")
        return config

    if _is_searching.get():
        return run()
    kernel, reason = search.kernel, None
    if is_forced or not kernel.is_cacheable() or not isinstance(search.args, list | tuple):
        reason = Miss.SWITCHED_OFF if is_forced else Miss.UNCACHEABLE
    elif kernel.env.process_group_name is not None:
        reason = Miss.RANKS_COMMUNICATE
    name = getattr(getattr(kernel, "kernel", None), "name", "a Helion kernel")
    with context.setting(_is_searching, True):
        if reason:
            cache.emit(Event("miss", WINNER.name, "", name, reason.value))
            cache.gate.begin_work(name, WINNER.name)
            return run()
        with cache.claim(WINNER, name, lambda: _identify(search), restore) as claim:
            if claim.hit:
                return claim.value
            config = run()
            claim.store(lambda: measurements.encode(config.to_json()))
            return config


@LAYER.wrap(f"{_SEARCH}:BaseSearch.autotune", requires="BaseSearch._apply_config_filter")
def _search(cache: Cache, original: Any, self: Any, *, skip_cache: bool = False) -> Any:
    """Serves a kernel's best configuration, or has one machine search for it."""
    return _serve(cache, self, lambda: original(self, skip_cache=skip_cache), is_forced=skip_cache)


@LAYER.wrap(f"{_CACHE}:AutotuneCacheBase._run_autotune_trials", requires="helion_key")
def _trials(cache: Cache, original: Any, self: Any, *, skip_cache: bool = False) -> Any:
    """Takes the best of several searches for one search."""

    def run() -> Any:
        return original(self, skip_cache=skip_cache)

    if not isinstance(self.autotuner, sys.modules[_SEARCH].BaseSearch):
        return run()
    return _serve(cache, self.autotuner, run, is_forced=skip_cache)


@LAYER.wrap("helion.autotuner.local_cache:LocalAutotuneCache.get")
def _get_own_file(cache: Cache, original: Any, self: Any) -> Any:
    """Passes over Helion's own files once an entry has been revoked."""
    return None if provisional.revocations(cache) else original(self)
