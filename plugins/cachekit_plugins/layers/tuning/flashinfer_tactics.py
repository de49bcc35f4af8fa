"""The tactics that FlashInfer's tuner picks: one entry for each operator and size.

A stored winner goes into the tuner's own tables, so it checks that as it would check its own file.
"""

import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from cachekit import Cache, Event, Files, Layer, Miss, Stage
from cachekit_plugins.common import context, releases
from cachekit_plugins.layers.tuning import measurements

_MODULE = "flashinfer.autotuner.autotuner"
TACTIC = measurements.kind("flashinfer_tactic", Stage.CHOOSING, "gpu", is_long=True)
LAYER = Layer(
    "flashinfer_tuner",
    {"flashinfer": releases.check("flashinfer", "0.7")},
    kinds=[TACTIC],
    enforces_gate=True,
)


@dataclass
class _Choice:
    """One call of `choose_one`. It looks each size up, and times it at once after a miss."""

    sizes_left: int = 0
    store_latest: Callable[[], None] = lambda: None

    def finish_size(self) -> None:
        store, self.store_latest = self.store_latest, lambda: None
        store()


_choice: ContextVar[_Choice | None] = ContextVar("cachekit_flashinfer", default=None)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | enum.Enum | sys.modules["torch"].dtype | None)


_source_of: Callable[[type], str] = functools.cache(inspect.getsource)


def _identity_of(runner: Any) -> str:
    """FlashInfer's own files tell runners apart by the names of their classes alone."""
    state = {name: value for name, value in vars(runner).items() if not name.endswith("_cache")}
    plain = sorted((name, repr(value)) for name, value in state.items() if _is_plain(value))
    return f"{_source_of(type(runner))} {plain}"


def _install(tuner: Any, key: Any, tactic: Any, policy: Any, candidates: Any) -> None:
    tuners_key = tuner._winner_cache_identity(), key
    tuner._winner_cache()[key] = (sys.modules[_MODULE]._json_to_tactic(tactic), None)
    tuner._profiling_cache_policies[tuners_key] = policy
    covered = {"candidate_keys": candidates.file_keys} if candidates else {}
    if candidates:
        tuner._profiling_cache_candidates[tuners_key] = candidates
        tuner._profiling_cache_selections[tuners_key] = covered
    tuner._dirty, tuner._dirty_seq = True, tuner._dirty_seq + 1
    if folder := tuner._active_managed_store:  # Other ranks may read their winners from there.
        fields = {"key_fields": key.key_fields, "profiling_policy": policy, **covered}
        folder.publish(key.file_key, key.runner_class_name, tactic, **fields)


@LAYER.wrap(f"{_MODULE}:AutoTuner.choose_one")
def _choose_one(cache: Cache, original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Holds the lease while an operator's sizes are timed."""
    if not self.is_tuning_mode:
        return original(self, *args, **kwargs)
    with cache.gate.enforced(), cache.leases.scope(), context.setting(_choice, choice := _Choice()):
        chosen = original(self, *args, **kwargs)
        choice.finish_size()
    return chosen


@LAYER.wrap(f"{_MODULE}:AutoTuner._generate_optimization_profiles")
def _count_sizes(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Tells the lookups that lead to timing from the last one, which only picks a result."""
    profiles = original(*args, **kwargs)
    if choice := _choice.get():
        choice.sizes_left = len(profiles)
    return profiles


@LAYER.wrap(
    f"{_MODULE}:AutoTuner.search_cache",
    requires="_collect_metadata _tune_process_group _tactic_to_json _json_to_tactic "
    "AutoTuner._winner_cache AutoTuner._winner_cache_identity AutoTuner._active_managed_store",
)
def _search_cache(
    cache: Cache,
    module: ModuleType,
    original: Any,
    self: Any,
    custom_op: str,
    runners: list[Any],
    input_shapes: Any,
    tuning_config: Any,
    inputs: Any = None,
    **options: Any,
) -> Any:
    """Serves the winner for one size, or has it stored once it has been timed."""
    arguments = (self, custom_op, runners, input_shapes, tuning_config, inputs)
    search = functools.partial(original, *arguments, **options)
    if (choice := _choice.get()) is None or not options.get("require_profiling_policy"):
        return search()
    choice.finish_size()
    choice.sizes_left -= 1
    if (found := search())[0] or choice.sizes_left < 0:
        return found
    is_together = module._tune_process_group is not None
    if is_together and not hasattr(module, "_all_ranks_hit_cache"):
        # In this release a rank that hit would leave the others waiting in a collective.
        cache.emit(Event("miss", TACTIC.name, "", custom_op, Miss.RANKS_COMMUNICATE.value))
        return found
    policy, candidates = self._profiling_policy(tuning_config), options.get("profiling_candidates")
    keys = [
        self._get_cache_key(
            custom_op, it, input_shapes, tuning_config, it.get_cache_key_extras(inputs)
        )
        for it in runners
    ]

    def identify() -> Iterator[str]:
        yield from (key.file_key for key in keys)
        yield from map(_identity_of, runners)
        yield repr([policy, candidates and candidates.file_keys, self._effective_measure_policy])
        yield repr([self._in_v2_context, *(str(getattr(it, "dtype", "")) for it in inputs)])

    def restore(files: Files) -> None:
        number, tactic = measurements.decode(files)
        _install(self, keys[number], tactic, policy, candidates)

    def store() -> None:
        is_found, number, tactic, _ = search()
        if is_found:
            claim.store(lambda: measurements.encode([number, module._tactic_to_json(tactic)]))

    kind = replace(TACTIC, stage=None) if is_together else TACTIC
    claim = cache.claim(kind, custom_op, identify, restore, facts=module._collect_metadata())
    if claim.begin() and (found := search())[0]:
        return found
    choice.store_latest = store
    return found


@LAYER.wrap(f"{_MODULE}:AutoTuner._profile_single_kernel")
def _time_tactic(cache: Cache, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Shows a benchmark to the gate and the leases."""
    cache.gate.begin_work("a FlashInfer benchmark", TACTIC.name)
    return original(*args, **kwargs)
