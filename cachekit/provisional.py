"""PROVISIONAL: what the built-in plugins use beyond the public API.

Any plugin may use these names, but each may change or go away in any release.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from cachekit.api.cache import Cache, Lookup, Stage
from cachekit.config.parsing import boolean as parse_boolean
from cachekit.config.parsing import did_you_mean, nearest
from cachekit.config.settings import DEFAULT_TTL, Settings
from cachekit.engine import gate, leased_loads
from cachekit.engine.leases import LeaseBusy, WaitBudget, current_budget
from cachekit.errors import StoreError
from cachekit.format.entry import Files
from cachekit.format.hints import purpose_of as hint_purpose
from cachekit.format.key import STORABLE, Key
from cachekit.handles import current_signer
from cachekit.patching import op_registrations, origins, pristine
from cachekit.patching.import_watch import around_compiler_imports, around_imports
from cachekit.patching.seams import without_patches
from cachekit.patching.torch_switches import block_torch_redis
from cachekit.reporting.explanation import INPUTS_FILE, KEY_PART, MissRecord, inputs_file
from cachekit.reporting.reporter import NotWarm
from cachekit.storage.local import local_folder
from cachekit.util.deadline import StoreThread
from cachekit.util.messages import describe, redact_url, warn_once
from cachekit.util.reasons import BYPASSES

if TYPE_CHECKING:
    from cachekit.engine.facade import CacheFacade
    from cachekit.engine.lookup import TieredLookup
    from cachekit.storage.relay import Address

__all__ = [
    "BYPASSES",
    "DEFAULT_TTL",
    "INPUTS_FILE",
    "KEY_PART",
    "STORABLE",
    "LeaseBusy",
    "NotWarm",
    "StoreThread",
    "WorkerContext",
    "add_owner",
    "around_compiler_imports",
    "around_imports",
    "block_torch_redis",
    "credit_once",
    "current_signer",
    "defer_miss",
    "describe",
    "did_you_mean",
    "gate_failures",
    "hint_purpose",
    "inputs_file",
    "load_binary",
    "load_measurement",
    "local_folder",
    "look_and_acquire",
    "nearest",
    "op_registrations",
    "origins",
    "parse_boolean",
    "phase",
    "prefetch_program",
    "pristine",
    "record_miss",
    "redact_url",
    "repair_kernel",
    "report_missing_facts",
    "require_warm",
    "seconds_spared",
    "warn_once",
    "without_patches",
]

T = TypeVar("T")


def _facade(cache: Cache) -> CacheFacade:
    return cast("CacheFacade", cache)


def load_binary(
    cache: Cache, key: Key, restore: Callable[[Files], T], *, expect_miss: bool
) -> T | None:
    """Like `Cache.load`, but wait for a process that is building it, or take the lease."""
    return leased_loads.load_binary(_facade(cache).session, key, restore, expect_miss=expect_miss)


def look_and_acquire(cache: Cache, key: Key, stage: Stage, look: Callable[[], object]) -> None:
    """Call `look`, and ask for the key's lease in the same round trip."""
    leased_loads.look_and_acquire(_facade(cache).session, key, stage, look)


def load_measurement(
    cache: Cache, key: Key, restore: Callable[[Files], T], stage: Stage
) -> T | None:
    """After a miss, wait for a process that is running this benchmark, or take the lease."""
    return leased_loads.load_measurement(_facade(cache).session, key, restore, stage)


def prefetch_program(
    cache: Cache, identity: str, on_known: Callable[[], object] = lambda: None
) -> None:
    """Start to fetch what the program with this digest used last time, and record what it uses.

    `on_known` is called on another thread, if the program has run before.
    """
    _facade(cache).session.prefetcher.start_program(identity, on_known)


def add_owner(cache: Cache, owner: Key, parts: Iterable[Key]) -> None:
    """Record that loading the entry `owner` loads the graphs `parts`, so they are prefetched."""
    _facade(cache).session.manifests.add_owner(owner, parts)


def record_miss(cache: Cache, name: str, reason: str, detail: str) -> None:
    """Record for `cachekit explain` a miss that has no key."""
    _facade(cache).session.stats_publisher.record_miss(MissRecord("", name, "", reason, detail))


def defer_miss(lookup: Lookup) -> Callable[[], None]:
    """Count this lookup's miss only if the returned function is called. Call it in the lookup."""
    return cast("TieredLookup", lookup).defer_miss()


def require_warm(
    cache: Cache, key: Key, inputs: Mapping[str, str] | None = None, note: str = ""
) -> None:
    """Call this after a miss and before its work. With the gate on, it raises `NotWarm`."""
    if cache.settings.require_warm:
        gate.fail(_facade(cache).session, key, inputs or {}, note)


def gate_failures(cache: Cache) -> list[str]:
    """The message of each `NotWarm` so far, for where torch has caught or wrapped one."""
    return _facade(cache).session.reporter.gate_failures


def phase(cache: Cache, name: str) -> AbstractContextManager[None]:
    """Count the time of a block under one of the phases of a run's record."""
    return _facade(cache).session.reporter.run.phases.of(name)


def seconds_spared(cache: Cache) -> float:
    """What hits have saved so far. Work that contains hits would have taken that much longer."""
    return _facade(cache).session.reporter.run.seconds_spared


def credit_once(cache: Cache, work: str, seconds: float) -> None:
    """Count as saved a piece of work that is in no graph's compile time, once for a process."""
    reporter = _facade(cache).session.reporter
    reporter.add_seconds_saved(reporter.run.credit(work, seconds))


def report_missing_facts(cache: Cache, kind: str, error: Exception) -> None:
    """Report the error that `Cache.facts` has raised."""
    _facade(cache).session.reporter.missing_facts(kind, error)


def repair_kernel(cache: Cache, kernel: object) -> None:
    """Call the hook `cachekit_repair` of every plugin."""
    _facade(cache).plugins.repair(kernel)


class WorkerContext(NamedTuple):
    """What a compile worker needs in order to use the cache as its parent does. It pickles."""

    settings: Settings
    relay: Address
    outage: str
    budget: WaitBudget

    @classmethod
    def of(cls, cache: Cache) -> WorkerContext:
        tiers = _facade(cache).session.tiers
        outage = str(tiers.outage or "")
        return cls(cache.settings, tiers.relay_address(), outage, current_budget())

    @contextlib.contextmanager
    def activate(self, *, blocking: bool) -> Iterator[None]:
        """Turn the worker's cache on with these settings, and open a lease scope for one job."""
        from cachekit import runtime

        outage = StoreError(self.outage) if self.outage else None
        cache = runtime.serve_parent(self.settings, self.relay, outage)
        with contextlib.ExitStack() as stack:
            if cache:
                scope = cache.session.leases.scope(budget=self.budget, blocking=blocking)
                stack.enter_context(scope)
            yield
