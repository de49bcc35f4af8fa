"""The built-in stores."""

from cachekit import Store, hookimpl
from cachekit.settings import Settings
from cachekit_plugins.stores import directory_url, redis_url
from cachekit_plugins.stores.directory import DirectoryStore
from cachekit_plugins.stores.redis_store import RedisStore


@hookimpl
def cachekit_open_store(url: str, settings: Settings) -> Store | None:
    if address := redis_url.parse(url):
        return RedisStore(address)
    if location := directory_url.parse(url):
        return DirectoryStore(*location, max_size=settings.max_directory_size, ttl=settings.ttl)
    return None
