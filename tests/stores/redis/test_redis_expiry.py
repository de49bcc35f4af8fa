import pytest

from tests.helpers import key_of, load, load_variant, save, save_variant

DAY = 86400


def test_every_key_expires(server, new_cache):
    cache = new_cache(server.url, ttl="7d")
    load(cache), save(cache)
    save_variant(cache, "x > 1")
    client = server.client()
    assert {round(client.ttl(key) / DAY) for key in client.scan_iter()} == {7}


def test_a_hit_renews_the_entry_and_its_hints(server, new_cache):
    save_variant(new_cache(server.url, ttl="1d"), "x > 1")
    reader = new_cache(server.url, ttl="7d")
    assert load_variant(reader, "x > 1") and reader.flush()
    client = server.client()
    assert {round(client.ttl(key) / DAY) for key in client.scan_iter()} == {7}


@pytest.mark.parametrize(("written", "days_left"), [("never", 0), ("30d", 30)])
def test_a_reader_never_shortens_a_life(server, new_cache, written, days_left):
    save(new_cache(server.url, ttl=written))
    reader = new_cache(server.url, ttl="1d")
    assert load(reader) and reader.flush()
    assert round(server.client().ttl(str(key_of(reader))) / DAY) == days_left
