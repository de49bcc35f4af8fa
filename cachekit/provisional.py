"""PROVISIONAL: what the built-in plugins use beyond the public API.

Any plugin may use these names, but each may change or go away in any release.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

from cachekit.api.cache import Cache
from cachekit.config.parsing import boolean as parse_boolean
from cachekit.config.parsing import did_you_mean, nearest
from cachekit.config.settings import DEFAULT_TTL, Settings
from cachekit.engine.leases import WaitBudget, current_budget
from cachekit.errors import PartialRead, StoreError, ValueTooLarge
from cachekit.format.hints import purpose_of as hint_purpose
from cachekit.format.key import STORABLE, digest
from cachekit.handles import current_signer
from cachekit.patching import import_watch, op_registrations, origins, pristine
from cachekit.patching.seams import without_patches
from cachekit.patching.torch_switches import without_torch_redis
from cachekit.reporting.explanation import KEY_PART
from cachekit.storage.local import local_folder
from cachekit.util import messages
from cachekit.util.deadline import StoreThread

if TYPE_CHECKING:
    from cachekit.engine.facade import CacheFacade
    from cachekit.reporting.reporter import Reporter
    from cachekit.storage.relay import Address

__all__ = [
    "DEFAULT_TTL",
    "KEY_PART",
    "STORABLE",
    "PartialRead",
    "StoreThread",
    "ValueTooLarge",
    "WorkerContext",
    "current_signer",
    "did_you_mean",
    "hint_purpose",
    "import_watch",
    "local_folder",
    "messages",
    "nearest",
    "op_registrations",
    "origins",
    "parse_boolean",
    "prefetch_program",
    "pristine",
    "repair_kernel",
    "reporter",
    "revocations",
    "without_patches",
    "without_torch_redis",
]


def _facade(cache: Cache) -> CacheFacade:
    return cast("CacheFacade", cache)


def prefetch_program(
    cache: Cache, identity: str, on_known: Callable[[], object] = lambda: None
) -> None:
    """Start to fetch what the program with this digest used last time, and record what it uses.

    `on_known` is called on another thread, if the program has run before.
    """
    _facade(cache).session.prefetcher.start_program(identity, on_known)


def revocations(cache: Cache) -> str:
    """A text that changes whenever any entry is revoked. It is empty if none ever was."""
    marks = _facade(cache).session.tiers.revocations.marks()
    return digest(repr(sorted(marks.items())))[:16] if marks else ""


def reporter(cache: Cache) -> Reporter:
    """What keeps the time that hits have saved, and that each phase of a run has taken."""
    return _facade(cache).session.reporter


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
