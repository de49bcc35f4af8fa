"""Gets each command to its server: a single one, the primary that Sentinel names, or a cluster."""

import inspect
import threading
import time
from collections.abc import Sequence
from typing import Any

from cachekit import StoreError
from cachekit_plugins.stores.redis_url import RedisAddress

Command = tuple[Any, ...]  # Its name, then its one key, then the rest.

# Deadlines are the core's job. This only frees the writer thread, and caps the send of one value.
_SOCKET_TIMEOUT_SECONDS = 300
_CONNECT_TIMEOUT_SECONDS = 10
# Short enough to get past a silent sentinel or node within the default deadline.
_SENTINEL_TIMEOUT_SECONDS = 0.4
_NODE_CONNECT_TIMEOUT_SECONDS = 0.5
_REDRAW_AT_MOST_EVERY_SECONDS = 1.0

# The nodes last seen behind each URL, for when the one that it names is the one that is lost.
_known_nodes: dict[tuple[str, int], list[tuple[str, int]]] = {}


def _client_options(address: RedisAddress, retries: int = 0) -> dict[str, Any]:
    """redis-py's defaults move, so all of them are set."""
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    # No HELLO and no CLIENT SETINFO: the first command is the first round trip.
    has_driver_info = "driver_info" in inspect.signature(redis.Redis.__init__).parameters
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
    return options | {k: v for k, v in address.options.items() if not k.startswith("sentinel_")}


def _connect(address: RedisAddress) -> Any:
    """A client that has not connected yet."""
    import redis

    if address.socket_path:
        return redis.Redis(unix_socket_path=address.socket_path, **_client_options(address))
    if not address.sentinels:
        return redis.Redis(address.host, address.port, **_client_options(address))
    to_sentinels = _client_options(address) | {
        "db": 0,
        "username": address.options.get("sentinel_username"),
        "password": address.options.get("sentinel_password"),
        "socket_timeout": _SENTINEL_TIMEOUT_SECONDS,
        "socket_connect_timeout": _SENTINEL_TIMEOUT_SECONDS,
    }
    sentinels: Any = redis.Sentinel(address.sentinels, sentinel_kwargs=to_sentinels)
    # The one retry asks the sentinels again, and so carries a command across a failover.
    return sentinels.master_for(address.service, **_client_options(address, retries=1))


def _pipelined(client: Any, commands: Sequence[Command]) -> list[Any]:
    pipeline = client.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    return list(pipeline.execute(raise_on_error=False))


class Servers:
    """A cluster is known by its first redirection, so a single server costs no extra round trip."""

    def __init__(self, address: RedisAddress, client: Any = None) -> None:
        self._address = address
        self._client = client or _connect(address)
        self._cluster: Any = None
        self._lock = threading.Lock()
        self._redrawn = 0.0

    def run(self, commands: Sequence[Command]) -> list[Any]:
        """The reply to each command, or the error with which the server refused it."""
        if self._cluster is None and self._seed not in _known_nodes:
            replies = _pipelined(self._client, commands)
            if not any(map(_is_redirection, replies)):
                return replies
            return self._retry_redirected(commands, replies)
        return self._retry_redirected(commands, self._run_on_nodes(commands))

    def primaries(self) -> list[Any]:
        if self._cluster is None and self._seed not in _known_nodes and not self._is_cluster():
            return [self._client]
        cluster = self._as_cluster()
        return [cluster.get_redis_connection(node) for node in cluster.get_primaries()]

    def close(self) -> None:
        self._client.close()
        self._client.connection_pool.disconnect()
        if self._cluster is not None:
            self._cluster.close()

    @property
    def _seed(self) -> tuple[str, int]:
        return self._address.socket_path or self._address.host, self._address.port

    def _is_cluster(self) -> bool:
        # By redirection too: INFO and CLUSTER are beyond the rights of many users. Of so many keys,
        # not all can be on one node of several.
        keys = [("EXISTS", f"cachekit:probe:{number}") for number in range(64)]
        return any(map(_is_redirection, _pipelined(self._client, keys)))

    def _as_cluster(self) -> Any:
        from redis.cluster import ClusterNode, RedisCluster

        with self._lock:
            if self._cluster is None:
                options = _client_options(self._address)
                options["socket_connect_timeout"] = _NODE_CONNECT_TIMEOUT_SECONDS
                options.pop("db", None)  # A cluster node has refused any but 0 before we get here.
                nodes = dict.fromkeys([self._seed, *_known_nodes.get(self._seed, ())])
                self._cluster = RedisCluster(
                    startup_nodes=[ClusterNode(*node) for node in nodes],
                    require_full_coverage=False,
                    **options,
                )
                self._remember_nodes()
            return self._cluster

    def _remember_nodes(self) -> None:
        _known_nodes[self._seed] = [(node.host, node.port) for node in self._cluster.get_nodes()]

    def _run_on_nodes(self, commands: Sequence[Command], last_try: bool = False) -> list[Any]:
        """Node by node: the cluster client's own pipeline gives up on all when one is lost."""
        from redis import exceptions

        cluster = self._as_cluster()
        replies: dict[int, Any] = {}
        try:
            by_node: dict[str, tuple[Any, list[int]]] = {}
            for position, command in enumerate(commands):
                node = cluster.get_node_from_key(command[1])
                by_node.setdefault(node.name, (node, []))[1].append(position)
            for node, positions in by_node.values():
                of_node = [commands[position] for position in positions]
                answers = _pipelined(cluster.get_redis_connection(node), of_node)
                replies.update(zip(positions, answers, strict=True))
        except exceptions.AuthenticationError:
            raise
        except (
            exceptions.ConnectionError,
            exceptions.TimeoutError,
            exceptions.SlotNotCoveredError,
        ):
            if last_try or not self._redraw():
                raise StoreError(
                    "a node of the cluster cannot be reached",
                    "Restart it, or give each primary a replica",
                    some_keys=True,
                ) from None
            rest = [position for position in range(len(commands)) if position not in replies]
            answers = self._run_on_nodes([commands[position] for position in rest], last_try=True)
            replies.update(zip(rest, answers, strict=True))
        return [replies[position] for position in range(len(commands))]

    def _redraw(self) -> bool:
        """Ask the cluster for its map of slots again, since a replica may have taken over."""
        if time.monotonic() - self._redrawn < _REDRAW_AT_MOST_EVERY_SECONDS:
            return False
        self._redrawn = time.monotonic()
        self._cluster.nodes_manager.initialize()
        self._remember_nodes()
        return True

    def _retry_redirected(self, commands: Sequence[Command], replies: list[Any]) -> list[Any]:
        from redis import exceptions

        redirected = [position for position, reply in enumerate(replies) if _is_redirection(reply)]
        if redirected and self._cluster is None:
            answers = self._run_on_nodes([commands[position] for position in redirected])
            for position, answer in zip(redirected, answers, strict=True):
                replies[position] = answer
        for position in redirected:
            if _is_redirection(replies[position]):
                # The slot has moved, or is moving. The client follows, and mends its map.
                try:
                    replies[position] = self._cluster.execute_command(*commands[position])
                except exceptions.ResponseError as refusal:
                    replies[position] = refusal
        return replies


def _is_redirection(reply: object) -> bool:
    from redis.exceptions import AskError

    return isinstance(reply, AskError)  # MOVED is a kind of ASK to redis-py.
