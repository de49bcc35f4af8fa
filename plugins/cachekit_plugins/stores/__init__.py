"""The built-in stores."""

from dataclasses import replace

from cachekit import Settings, Store, hookimpl
from cachekit_plugins.stores.bucket import bucket_url
from cachekit_plugins.stores.bucket.bucket_store import BucketStore
from cachekit_plugins.stores.directory import directory_url
from cachekit_plugins.stores.directory.directory_store import DirectoryStore
from cachekit_plugins.stores.redis import redis_url
from cachekit_plugins.stores.redis.redis_store import RedisStore


@hookimpl
def cachekit_open_store(url: str, settings: Settings) -> Store | None:
    if address := redis_url.parse(url):
        is_unguarded = settings.needs_restricted_writers and not address.has_credentials
        return RedisStore(replace(address, stays_on_loopback=is_unguarded and address.is_local))
    if bucket := bucket_url.parse(url):
        return BucketStore(bucket_url.client_for(bucket), bucket.prefix)
    if location := directory_url.parse(url):
        return DirectoryStore(*location, max_size=settings.max_directory_size, ttl=settings.ttl)
    return None
