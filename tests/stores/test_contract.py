import fakeredis
import pytest

from cachekit.admin.target import Target
from cachekit.testing import StoreContract
from cachekit_plugins.stores.directory.directory_store import DirectoryStore
from cachekit_plugins.stores.redis import redis_url
from cachekit_plugins.stores.redis.redis_store import RedisStore
from scripts import redis_server


class TestDirectory(StoreContract):
    @pytest.fixture
    def store(self, tmp_path):
        return DirectoryStore(str(tmp_path / "store"), max_size=10**9)


class TestFakeredis(StoreContract):
    @pytest.fixture
    def store(self):
        client = fakeredis.FakeRedis(server=fakeredis.FakeServer())
        return RedisStore(redis_url.RedisAddress(), client)


class TestRedisServer(StoreContract):
    @pytest.fixture
    def store(self, server):
        return RedisStore(redis_url.parse(server.url))


class TestValkey(StoreContract):
    @pytest.fixture
    def store(self, start_redis):
        return RedisStore(redis_url.parse(start_redis(program="valkey-server").url))


@pytest.mark.usefixtures("patient_swaps")
class TestS3(StoreContract):
    @pytest.fixture
    def store(self, bucket):
        return Target.open(bucket).store


@pytest.fixture(scope="module")
def nodes(need, tmp_path_factory):
    need("redis-server", redis_server.is_installed())
    with redis_server.cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


class TestCluster(StoreContract):
    @pytest.fixture
    def store(self, nodes):
        for node in nodes:
            node.client().flushall()
        return RedisStore(redis_url.parse(nodes[1].url))
