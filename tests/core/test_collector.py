import gc

import pytest

from cachekit import collector


@pytest.fixture(autouse=True)
def usual_collector():
    threshold = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.unfreeze()
    gc.enable()
    gc.set_threshold(*threshold)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_pause_ends_as_it_began_even_by_an_error(enabled):
    gc.enable() if enabled else gc.disable()
    with pytest.raises(ImportError), collector.paused():
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled() is enabled


def test_what_the_user_froze_stays_frozen():
    gc.freeze()
    with collector.paused():
        pass
    assert gc.get_freeze_count() > 10_000


def test_sparing_nests_and_ends_at_the_first_miss():
    with collector.sparing():
        with collector.sparing():
            assert gc.get_threshold()[0] > 700
        assert gc.get_threshold()[0] > 700
        collector.stop_sparing()
        assert gc.get_threshold()[0] == 700
    assert gc.get_threshold()[0] == 700


def test_a_threshold_that_the_user_sets_meanwhile_stays():
    with collector.sparing():
        gc.set_threshold(5)
    assert gc.get_threshold()[0] == 5
