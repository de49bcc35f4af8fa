"""Gets each command to its server: a single one, the primary that Sentinel names, or a cluster."""

import inspect
import ssl
from collections.abc import Sequence
from typing import Any

from cachekit_plugins.stores.redis.redis_cluster import Cluster, Command, pipelined
from cachekit_plugins.stores.redis.redis_connections import PasswordFile, adapt
from cachekit_plugins.stores.redis.redis_url import RedisAddress

# Deadlines are the core's job. This only frees the writer thread, and caps the send of one value.
_SOCKET_TIMEOUT_SECONDS = 300
_CONNECT_TIMEOUT_SECONDS = 10
# These are short enough to get past a silent sentinel or node within the default deadline.
_SENTINEL_TIMEOUT_SECONDS = 0.4
_NODE_TIMEOUT_SECONDS = 0.4


def _client_options(address: RedisAddress, retries: int = 0) -> dict[str, Any]:
    """redis-py's defaults move, so all of them are set."""
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    # Without HELLO and CLIENT SETINFO, the first command is the first round trip.
    parameters = inspect.signature(redis.Redis.__init__).parameters
    has_driver_info = "driver_info" in parameters
    options: dict[str, Any] = {
        "protocol": 2,
        **dict.fromkeys(("driver_info",) if has_driver_info else ("lib_name", "lib_version")),
        "retry": Retry(NoBackoff(), retries),
        "socket_timeout": _SOCKET_TIMEOUT_SECONDS,
        "max_connections": 2**20,
    }
    if not address.socket_path:
        options.update(socket_connect_timeout=_CONNECT_TIMEOUT_SECONDS, socket_keepalive=True)
    if address.options.get("ssl"):
        options["ssl_check_hostname"] = address.options.get("ssl_cert_reqs") != "none"
    # Python 3.13 refuses a private CA whose certificates lack a key identifier, as Google's do.
    if "ssl_exclude_verify_flags" in parameters and {"ssl_ca_certs", "ssl_ca_path"} & {
        *address.options
    }:
        asked_for = address.options.get("ssl_include_verify_flags", ())
        options["ssl_exclude_verify_flags"] = list({ssl.VERIFY_X509_STRICT} - {*asked_for})
    options |= {k: v for k, v in address.options.items() if not k.startswith("sentinel_")}
    if path := options.pop("password_file", None):
        options.pop("password", None)
        options["credential_provider"] = PasswordFile(path, options.pop("username", None))
    return options


def _connect(address: RedisAddress) -> Any:
    """A client that has not connected yet."""
    import redis

    if address.socket_path:
        return redis.Redis(unix_socket_path=address.socket_path, **_client_options(address))
    if not address.sentinels:
        return redis.Redis(address.host, address.port, **_client_options(address))
    to_sentinels = _client_options(address) | {
        "db": 0,
        "credential_provider": None,
        "username": address.options.get("sentinel_username"),
        "password": address.options.get("sentinel_password"),
        "socket_timeout": _SENTINEL_TIMEOUT_SECONDS,
        "socket_connect_timeout": _SENTINEL_TIMEOUT_SECONDS,
    }
    sentinels: Any = redis.Sentinel(address.sentinels, sentinel_kwargs=to_sentinels)
    # The one retry asks the sentinels again, and so carries a command across a failover.
    return sentinels.master_for(address.service, **_client_options(address, retries=1))


class Servers:
    """A cluster is known by its first redirection, so a single server costs no extra round trip."""

    def __init__(self, address: RedisAddress, client: Any = None) -> None:
        self._client = client or adapt(_connect(address), address.stays_on_loopback)
        options = _client_options(address) | {"socket_connect_timeout": _NODE_TIMEOUT_SECONDS}
        seed = (address.socket_path or address.host, address.port)
        self._cluster = Cluster(seed, options, address.stays_on_loopback)
        self._has_worked = False

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """The reply to each command, or the error with which the server refused it."""
        from redis import exceptions

        # What worked before may only need a new connection: a load balancer has dropped the old
        # one, its token has expired, or its server has become a replica behind the same name.
        if self._has_worked:
            try:
                replies = self._run(commands)
            except exceptions.ConnectionError:
                if not self._has_worked:  # The store has been closed.
                    raise
            else:
                if not any(isinstance(reply, exceptions.ReadOnlyError) for reply in replies):
                    return replies
            self._client.connection_pool.disconnect(inuse_connections=False)
        replies = self._run(commands)
        self._has_worked = True
        return replies

    def _run(self, commands: Sequence[Command]) -> list[Any]:
        if self._cluster.is_known():
            return self._cluster.run(commands)
        return self._cluster.follow_redirections(commands, pipelined(self._client, commands))

    def primaries(self) -> list[Any]:
        if not self._cluster.is_known():
            # Many users may not call INFO. Of this many keys, one is on another node of any
            # cluster.
            self.run([("EXISTS", f"cachekit:probe:{number}") for number in range(64)])
        return self._cluster.primaries() if self._cluster.is_known() else [self._client]

    def close(self) -> None:
        self._has_worked = False
        self._client.close()
        self._client.connection_pool.disconnect()
        self._cluster.close()
