import pytest
from example_plugin import SqliteStore

from cachekit.testing import StoreContract


class TestSqliteStore(StoreContract):
    shared = False  # It keeps the base class's sets, counts and leases.

    @pytest.fixture
    def store(self, tmp_path):
        return SqliteStore(str(tmp_path / "cache.db"))
