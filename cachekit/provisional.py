"""PROVISIONAL: what the built-in plugins use beyond the public API.

Any plugin may use these names, but each may change or go away in any release.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

from cachekit.api.cache import Cache, Stage
from cachekit.config.parsing import boolean as parse_boolean
from cachekit.config.parsing import did_you_mean, nearest
from cachekit.config.settings import DEFAULT_TTL, Settings
from cachekit.engine import leased_loads
from cachekit.engine.leases import LeaseBusy, WaitBudget, current_budget
from cachekit.errors import StoreError
from cachekit.format.entry import Files
from cachekit.format.hints import purpose_of as hint_purpose
from cachekit.format.key import STORABLE, Key
from cachekit.handles import current_signer
from cachekit.patching import op_registrations
from cachekit.patching.import_watch import around_compiler_imports
from cachekit.patching.torch_switches import block_torch_redis
from cachekit.reporting.explanation import INPUTS_FILE, MissRecord, inputs_file
from cachekit.storage.local import local_folder
from cachekit.util.deadline import IO_THREAD
from cachekit.util.messages import describe, redact_url, warn_once

if TYPE_CHECKING:
    from cachekit.engine.facade import CacheFacade
    from cachekit.storage.relay import Address

__all__ = [
    "DEFAULT_TTL",
    "INPUTS_FILE",
    "IO_THREAD",
    "STORABLE",
    "LeaseBusy",
    "WorkerContext",
    "add_owner",
    "around_compiler_imports",
    "block_torch_redis",
    "current_signer",
    "describe",
    "did_you_mean",
    "hint_purpose",
    "inputs_file",
    "load_binary",
    "load_measurement",
    "local_folder",
    "nearest",
    "op_registrations",
    "parse_boolean",
    "prefetch_program",
    "record_miss",
    "redact_url",
    "repair_kernel",
    "report_missing_facts",
    "warn_once",
]

T = TypeVar("T")


def _facade(cache: Cache) -> CacheFacade:
    return cast("CacheFacade", cache)


def load_binary(
    cache: Cache, key: Key, restore: Callable[[Files], T], *, expect_miss: bool
) -> T | None:
    """Like `Cache.load`, but wait for a process that is building it, or take the lease."""
    return leased_loads.load_binary(_facade(cache).session, key, restore, expect_miss=expect_miss)


def load_measurement(
    cache: Cache, key: Key, restore: Callable[[Files], T], stage: Stage
) -> T | None:
    """After a miss, wait for a process that is running this benchmark, or take the lease."""
    return leased_loads.load_measurement(_facade(cache).session, key, restore, stage)


def prefetch_program(cache: Cache, identity: str) -> None:
    """Start to fetch what the program with this digest used last time, and record what it uses."""
    _facade(cache).session.prefetcher.start_program(identity)


def add_owner(cache: Cache, owner: Key, parts: Iterable[Key]) -> None:
    """Record that loading the entry `owner` loads the graphs `parts`, so they are prefetched."""
    _facade(cache).session.manifests.add_owner(owner, parts)


def record_miss(cache: Cache, name: str, reason: str, detail: str) -> None:
    """Record for `cachekit explain` a miss that has no key."""
    _facade(cache).session.stats_publisher.record_miss(MissRecord("", name, "", reason, detail))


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
