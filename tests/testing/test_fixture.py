import pytest
import redis
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

import cachekit


@pytest.mark.compiles
def test_the_fixture_gives_a_test_a_working_cache(cachekit_fakeredis):
    for _ in range(2):
        torch._dynamo.reset()
        counters.clear()
        with fresh_cache():
            torch.compile(lambda x: x @ x)(torch.eye(3))
        assert cachekit.flush()
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert (cachekit.stats()["hits"], cachekit.stats()["uploads"]) == (2, 2)
    assert redis.Redis.from_url(cachekit_fakeredis, protocol=2).dbsize()
