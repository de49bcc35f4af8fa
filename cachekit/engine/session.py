"""Builds the parts of the cache in order, and gives each the parts that it uses."""

import functools

from cachekit.config.settings import Settings
from cachekit.engine.gate import WarmGate
from cachekit.engine.leases import LeaseManager
from cachekit.engine.lookup import TieredLookup
from cachekit.engine.manifests import Manifests
from cachekit.engine.prefetch import Prefetcher
from cachekit.engine.run_publisher import RunPublisher
from cachekit.engine.saver import Saver
from cachekit.engine.stats_publisher import StatsPublisher
from cachekit.plugin_manager import PluginManager
from cachekit.reporting.counters import Counters
from cachekit.reporting.reporter import Reporter
from cachekit.storage.relay import Address
from cachekit.storage.tiers import Tiers


class Session:
    """All that belongs to one process: threads, connections and counters. A fork gets a new one."""

    def __init__(
        self,
        settings: Settings,
        plugins: PluginManager,
        counters: Counters,
        parent: Address | None = None,
    ) -> None:
        open_store = functools.partial(plugins.open_store, settings=settings)
        self.reporter = reporter = Reporter(settings, counters, plugins.event)
        self.tiers = tiers = Tiers(settings, open_store, reporter, parent)
        self.leases = leases = LeaseManager(tiers, settings, reporter.run.phases)
        self.manifests = manifests = Manifests(tiers, settings)
        self.prefetcher = Prefetcher(tiers, manifests, settings)
        self.stats_publisher = stats = StatsPublisher(tiers, reporter.run, settings)
        self.run_publisher = RunPublisher(tiers, reporter.run, settings, stats, open_store)
        self.saver = Saver(tiers, manifests, reporter, settings, plugins.should_store)
        self.gate = WarmGate(settings, reporter, stats, leases.heartbeat)
        self._parts = (tiers, manifests, self.prefetcher, self.saver, reporter, stats, leases)
        self._kind_named = plugins.kind_named

    def close(self) -> None:
        try:
            self.run_publisher.close()
        finally:
            self.tiers.close()

    def lookup(self, kind: str, *, counted: bool = True) -> TieredLookup:
        return TieredLookup(self._kind_named(kind), self._parts, counted=counted)
