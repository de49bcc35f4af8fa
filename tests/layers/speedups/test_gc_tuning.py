import gc
import weakref

import pytest
import torch  # noqa: F401 - the layer is at work only beside it

from cachekit_plugins.layers.speedups import gc_tuning


@pytest.fixture(autouse=True)
def usual_collector():
    threshold = gc.get_threshold()
    gc.set_threshold(700)
    yield
    gc.set_threshold(*threshold)


class Trainer:
    def __init__(self):
        self.callback = self.__init__


def dropped_long_ago():
    trainer = Trainer()
    gc.collect()
    return weakref.ref(trainer)


@pytest.mark.parametrize("why", ["a miss", "much memory"])
def test_what_a_first_compile_would_have_freed_is_freed(why, monkeypatch):
    monkeypatch.setattr(gc_tuning, "_holds_much_memory", lambda: why == "much memory")
    trainer, threshold = dropped_long_ago(), gc_tuning.Threshold()
    with threshold.raised():
        if why == "a miss":
            threshold.restore()
    assert trainer() is None


def test_frames_nest_and_a_real_compile_collects_as_usual():
    threshold = gc_tuning.Threshold()
    with threshold.raised():
        with threshold.raised():
            assert gc.get_threshold()[0] > 700
        assert gc.get_threshold()[0] > 700
        threshold.restore()
        assert gc.get_threshold()[0] == 700
    assert gc.get_threshold()[0] == 700


def test_a_raised_threshold_that_torch_puts_back_does_not_stay():
    threshold = gc_tuning.Threshold()
    with threshold.raised():
        found_by_torch = gc.get_threshold()
        threshold.restore()
        gc.set_threshold(*found_by_torch)
    assert gc.get_threshold()[0] == 700


def test_a_threshold_that_the_user_sets_meanwhile_stays():
    with gc_tuning.Threshold().raised():
        gc.set_threshold(5)
    assert gc.get_threshold()[0] == 5
