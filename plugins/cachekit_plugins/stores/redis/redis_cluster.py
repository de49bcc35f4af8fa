"""Routes commands to the nodes of a Redis Cluster, over redis-py's plain clients.

Its `RedisCluster` does not suit a cache: it cannot be made while its default node is down, its
pipeline fails as a whole with one node, and each new one downloads the table of all commands.
"""

import bisect
import contextlib
import time
from collections.abc import Sequence
from typing import Any

from cachekit import StoreError
from cachekit_plugins.stores.redis.redis_connections import adapt
from cachekit_plugins.stores.redis.redis_faults import is_tls_failure

Command = tuple[Any, ...]  # A command is its name, its one key, and further arguments.
Node = tuple[str, int]

_MOST_REDIRECTIONS = 5
_REDRAW_AT_MOST_EVERY_SECONDS = 1.0

# The nodes last seen behind each URL, for when the one that it names is the one that is lost.
_known_nodes: dict[Node, list[Node]] = {}


def pipelined(client: Any, commands: Sequence[Command]) -> list[Any]:
    pipeline = client.pipeline(transaction=False)
    for command in commands:
        pipeline.execute_command(*command)
    return [_typed(reply) for reply in pipeline.execute(raise_on_error=False)]


def _typed(reply: Any) -> Any:
    """Before 6.0, only redis-py's own cluster client gives a cluster's errors their classes."""
    from redis import exceptions

    if type(reply) is not exceptions.ResponseError:
        return reply
    classes = {
        "MOVED": exceptions.MovedError,
        "ASK": exceptions.AskError,
        "CLUSTERDOWN": exceptions.ClusterDownError,
    }
    code, _, rest = str(reply).partition(" ")
    return classes[code](rest) if code in classes else reply


class Cluster:
    """The map of a cluster's slots, and a client for each node."""

    def __init__(self, seed: Node, client_options: dict[str, Any], stays_on_loopback: bool) -> None:
        self._seed, self._stays_on_loopback = seed, stays_on_loopback
        self._options = client_options
        self._clients: dict[Node, Any] = {}
        # This holds the first slot of each range, and its primary.
        self._slots: list[tuple[int, Node]] = []
        self._drawn = float("-inf")

    def is_known(self) -> bool:
        from redis.exceptions import RedisError

        if self._seed in _known_nodes and not self._slots:
            # An earlier connection saw a cluster. A single server may have taken the address since.
            with contextlib.suppress(RedisError):
                self._draw_map()
        return self._seed in _known_nodes

    def run(self, commands: Sequence[Command]) -> list[Any]:
        return self.follow_redirections(commands, self._on_their_nodes(commands))

    def follow_redirections(self, commands: Sequence[Command], replies: list[Any]) -> list[Any]:
        from redis.exceptions import AskError, MovedError

        for _ in range(_MOST_REDIRECTIONS):
            by_node: dict[Node, list[int]] = {}
            for position, reply in enumerate(replies):
                if isinstance(reply, AskError):  # MOVED is a kind of ASK to redis-py.
                    by_node.setdefault(self._node(reply.host, reply.port), []).append(position)
            if not by_node:
                break
            if any(isinstance(reply, MovedError) for reply in replies):
                self._draw_map()
            for node, positions in by_node.items():
                # ASKING gets a command into a slot that is moving, and is harmless elsewhere.
                asking = [part for at in positions for part in (("ASKING",), commands[at])]
                for position, reply in zip(positions, self._send(node, asking)[1::2], strict=True):
                    replies[position] = reply
        return replies

    def primaries(self) -> list[Any]:
        if not self._slots:
            self._draw_map()
        return [self._client(node) for node in dict.fromkeys(node for _, node in self._slots)]

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def _on_their_nodes(self, commands: Sequence[Command]) -> list[Any]:
        if not self._slots:
            self._draw_map()
        by_node: dict[Node, list[int]] = {}
        for position, command in enumerate(commands):
            by_node.setdefault(self._owner(command), []).append(position)
        replies: dict[int, Any] = {}
        for node, positions in by_node.items():
            of_node = [commands[position] for position in positions]
            try:
                answers = self._send(node, of_node)
            except StoreError:
                self._draw_map()  # A replica may have taken its place.
                if (successor := self._owner(of_node[0])) == node:
                    raise
                answers = self._send(successor, of_node)
            replies.update(zip(positions, answers, strict=True))
        return [replies[position] for position in range(len(commands))]

    def _owner(self, command: Command) -> Node:
        from redis.crc import key_slot

        slots = self._slots
        after = bisect.bisect_right(slots, key_slot(command[1].encode()), key=lambda r: r[0])
        return slots[after - 1][1]

    def _send(self, node: Node, commands: Sequence[Command]) -> list[Any]:
        from redis import exceptions

        try:
            if node in self._clients:
                # Its connection may have been dropped while it was idle, so it gets a second try.
                with contextlib.suppress(exceptions.ConnectionError):
                    return pipelined(self._client(node), commands)
                self._client(node).connection_pool.disconnect(inuse_connections=False)
            return pipelined(self._client(node), commands)
        except (exceptions.ConnectionError, exceptions.TimeoutError) as error:
            if isinstance(error, exceptions.AuthenticationError) or is_tls_failure(error):
                raise
            raise StoreError(
                f"a node of the cluster cannot be reached ({node[0]}:{node[1]})",
                "Restart it, or give each primary a replica",
                some_keys=True,
            ) from None

    def _draw_map(self) -> None:
        from redis.exceptions import RedisError

        if self._slots and time.monotonic() - self._drawn < _REDRAW_AT_MOST_EVERY_SECONDS:
            return
        self._drawn = time.monotonic()
        fault: Exception = StoreError(
            "no node of the cluster can be reached", "Check that they are running"
        )
        for node in dict.fromkeys([*_known_nodes.get(self._seed, ()), self._seed]):
            try:
                (ranges,) = self._send(node, [("CLUSTER", "SLOTS")])
            except StoreError:
                continue
            except RedisError as refusal:
                ranges = refusal
            if isinstance(ranges, Exception):
                fault = ranges  # Another server may have a lost node's address, so ask the rest.
            elif ranges:
                self._slots = sorted((found[0], self._node(*found[2][:2])) for found in ranges)
                listed = [self._node(*server[:2]) for found in ranges for server in found[2:]]
                _known_nodes[self._seed] = [node, *listed]  # First the one that has answered.
                return
        _known_nodes.pop(self._seed, None)  # What comes back under the URL may be no cluster.
        raise fault

    def _node(self, host: bytes | str | None, port: int) -> Node:
        # No host means "the one that you asked".
        return (host.decode() if isinstance(host, bytes) else host) or self._seed[0], int(port)

    def _client(self, node: Node) -> Any:
        import redis

        if node not in self._clients:
            client = redis.Redis(*node, **self._options)
            self._clients.setdefault(node, adapt(client, self._stays_on_loopback, self._seed[0]))
        return self._clients[node]
