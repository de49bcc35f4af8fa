"""From redis-py's exceptions to a cause and a remedy, with no password in either."""

import socket
import ssl

from cachekit import StoreError
from cachekit_plugins.stores.redis.redis_connections import passwords_of
from cachekit_plugins.stores.redis.redis_url import RedisAddress

_OR_READ_ONLY = "or set CACHEKIT_MODE=read-only"


def is_wrong_type(error: Exception) -> bool:
    return "WRONGTYPE" in str(error)


def is_tls_failure(error: Exception) -> bool:
    return any(isinstance(e, ssl.SSLError) for e in (error, error.__cause__ or error.__context__))


def explain(error: Exception, address: RedisAddress, *, writing: bool) -> StoreError:
    from redis import exceptions
    from redis.sentinel import MasterNotFoundError

    if isinstance(error, StoreError):
        return error
    text = str(error)
    for secret in passwords_of(address):
        text = text.replace(secret, "***")  # A server may repeat the arguments of a command.
    text = text[:200].rstrip(".")
    underlying = error.__cause__ or error.__context__

    if isinstance(
        error, exceptions.AuthenticationError | exceptions.AuthenticationWrongNumberOfArgsError
    ):
        cause = "authentication failed: the user name or password is wrong or missing"
        return StoreError(
            cause,
            "Correct them in the URL"
            + (" or its password_file" if "password_file" in address.options else ""),
        )
    if isinstance(error, exceptions.OutOfMemoryError):
        remedy = "Raise maxmemory, or set maxmemory-policy to volatile-lru"
        return StoreError("the server is out of memory", remedy, writes_only=writing)
    if isinstance(error, exceptions.ReadOnlyError):
        remedy = f"Point the URL at the primary, {_OR_READ_ONLY}"
        return StoreError("the server is a read-only replica", remedy, writes_only=writing)
    if isinstance(error, exceptions.NoPermissionError):
        remedy = "Grant the user access to the keys cachekit:*"
        if writing:
            remedy = f"Grant the user write access, {_OR_READ_ONLY}"
        return StoreError(f"permission denied ({text})", remedy, writes_only=writing)
    if isinstance(error, MasterNotFoundError):
        cause = f"no sentinel names a working primary for {address.service!r}"
        return StoreError(cause, "Check the service name, the sentinels and sentinel_password")
    if isinstance(error, exceptions.ClusterDownError):
        remedy = "Give each primary a replica, or set cluster-require-full-coverage to no"
        return StoreError("the cluster is down", remedy, some_keys="not served" in text)
    if isinstance(error, exceptions.BusyLoadingError):
        return StoreError("the server is still loading its data", "It is tried again later")
    if isinstance(error, exceptions.ResponseError):
        return StoreError(
            f"the server refused a command ({text})", "Check its log", writes_only=writing
        )
    if isinstance(underlying, socket.gaierror | UnicodeError) or isinstance(error, UnicodeError):
        return StoreError("the host name does not resolve", "Check the URL and DNS")
    if is_tls_failure(error):
        remedy = "Check the URL options ssl_ca_certs, ssl_certfile and ssl_keyfile"
        return StoreError(f"TLS failed ({text})", remedy)
    if isinstance(error, exceptions.InvalidResponse):
        return StoreError("the answer is not Redis's protocol", "Check the host and the port")
    return StoreError(
        f"the connection failed ({text})", "Check the URL, and that the server is running"
    )
