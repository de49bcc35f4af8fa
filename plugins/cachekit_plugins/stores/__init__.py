"""The built-in stores."""

from cachekit import Settings, Store, hookimpl
from cachekit_plugins.stores.directory import directory_url
from cachekit_plugins.stores.directory.directory_store import DirectoryStore
from cachekit_plugins.stores.redis import redis_url
from cachekit_plugins.stores.redis.redis_store import RedisStore


@hookimpl
def cachekit_open_store(url: str, settings: Settings) -> Store | None:
    if address := redis_url.parse(url):
        return RedisStore(address)
    if location := directory_url.parse(url):
        return DirectoryStore(*location, max_size=settings.max_directory_size, ttl=settings.ttl)
    return None
