"""Each part of the cache works when it is given only what it uses."""

import pytest

from cachekit import Key, Kind, Stage, digest
from cachekit.config import settings
from cachekit.engine.leases import LeaseManager
from cachekit.engine.lookup import TieredLookup
from cachekit.engine.manifests import Manifests
from cachekit.engine.prefetch import Prefetcher
from cachekit.engine.saver import Saver
from cachekit.engine.stats_publisher import StatsPublisher
from cachekit.format import entry, hints
from cachekit.format.header import make_header
from cachekit.reporting.counters import Counters
from cachekit.reporting.phases import Phases
from cachekit.reporting.reporter import Reporter
from cachekit.storage.tiers import Tiers
from cachekit.storage.writer import Upload
from cachekit_plugins.stores.directory.directory_store import DirectoryStore
from cachekit_plugins.stores.directory.directory_url import parse
from tests.helpers import FILES

KEY = Key("default", "test", digest("a"))


def open_store(url):
    return DirectoryStore(*parse(url), max_size=10**9)


@pytest.fixture
def chosen(tmp_path):
    return settings.load({}, {"url": tmp_path / "store"})


@pytest.fixture
def reporter(chosen):
    return Reporter(chosen, Counters(), lambda event: None)


@pytest.fixture
def tiers(chosen, reporter):
    yield (tiers := Tiers(chosen, open_store, reporter))
    tiers.close()


def test_leases(tiers, chosen):
    leases = LeaseManager(tiers, chosen, Phases())
    with leases.scope():
        leases.try_acquire(KEY, stage=Stage.COMPILING)
        assert open_store(chosen.url).lease(KEY.hint("lease"), "another", 60) != "another"
    assert tiers.flush() and open_store(chosen.url).lease(KEY.hint("lease"), "me", 60) == "me"


def test_a_manifest_tells_the_next_prefetcher_what_to_fetch(tiers, chosen):
    blob = entry.encode(make_header(str(KEY), "test", "a"), FILES, None, 10**6)
    tiers.submit(Upload(KEY, blob))
    manifests = Manifests(tiers, chosen)
    manifests.was_read(manifests.begin_program("a"), [])
    manifests.add(KEY)
    assert tiers.flush()

    prefetcher = Prefetcher(tiers, Manifests(tiers, chosen), chosen)
    prefetcher.start_program("a")
    prefetcher.settle()
    assert prefetcher.get([KEY]) == [blob]


def test_a_lookup_finds_what_a_saver_stored_and_its_hit_is_published(tiers, chosen, reporter):
    manifests = Manifests(tiers, chosen)
    saver = Saver(tiers, manifests, reporter, chosen, lambda header: True)
    saver.save(KEY, lambda: FILES, 1.0)
    prefetcher = Prefetcher(tiers, manifests, chosen)
    publisher = StatsPublisher(tiers, reporter.run, chosen)
    leases = LeaseManager(tiers, chosen, Phases())
    parts = (tiers, manifests, prefetcher, saver, reporter, publisher, leases)

    with TieredLookup(Kind("test", ()), parts) as lookup:
        assert lookup.find(KEY).files == FILES
    assert tiers.flush()
    assert open_store(chosen.url).counts(hints.name("default", "counters"))["hits:test"] == 1
