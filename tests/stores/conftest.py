import pytest

from cachekit_plugins.stores.bucket import bucket_objects


@pytest.fixture
def patient_swaps(monkeypatch):
    """A bucket gives up a contested hint after a while, which a busy machine would reach."""
    monkeypatch.setattr(bucket_objects, "_LONGEST_SWAP_SECONDS", 600)
    monkeypatch.setattr(bucket_objects, "_SWAP_ATTEMPTS", 100)
