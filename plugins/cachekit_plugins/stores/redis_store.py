"""Redis and Valkey. Every command touches one key, and none is linear in the size of the store."""

import contextlib
import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from cachekit import StoreError
from cachekit_plugins.stores.redis_faults import explain, is_wrong_type
from cachekit_plugins.stores.redis_url import RedisAddress

# Values are read in rounds of a bounded size. That tells a slow link from a dripping server, and
# refuses an oversized value before it is in memory.
_FIRST_ROUND_BYTES = 256 * 1024
_LARGEST_ROUND_BYTES = 32 * 1024 * 1024
_QUICK_ROUND_SECONDS = 0.2
# Deadlines are the core's job. This only frees the writer thread, and caps the send of one value.
_SOCKET_TIMEOUT_SECONDS = 300
_CONNECT_TIMEOUT_SECONDS = 10
_REFRESH_AT_MOST_EVERY_SECONDS = 3600


def connect(address: RedisAddress) -> Any:
    """A client that has not connected yet. redis-py's defaults move, so all of them are set."""
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry

    # No HELLO and no CLIENT SETINFO: the first command is the first round trip.
    has_driver_info = "driver_info" in inspect.signature(redis.Redis.__init__).parameters
    quiet = ("driver_info",) if has_driver_info else ("lib_name", "lib_version")
    options: dict[str, Any] = {
        "protocol": 2,
        **dict.fromkeys(quiet),
        "retry": Retry(NoBackoff(), 0),
        "socket_timeout": _SOCKET_TIMEOUT_SECONDS,
        "max_connections": 2**20,
        "ssl_check_hostname": address.options.get("ssl_cert_reqs") != "none",
        **address.options,
    }
    if address.socket_path:
        return redis.Redis(unix_socket_path=address.socket_path, **options)
    return redis.Redis(
        address.host,
        address.port,
        socket_connect_timeout=_CONNECT_TIMEOUT_SECONDS,
        socket_keepalive=True,
        **options,
    )


class RedisStore:
    def __init__(self, address: RedisAddress, client: Any = None) -> None:
        self._address = address
        self._client = client or connect(address)

    def get(
        self, keys: Sequence[str], limit: int, progress: Callable[[], None]
    ) -> list[bytes | None]:
        if not keys:
            return []
        share = min(_share(_FIRST_ROUND_BYTES, len(keys)), limit + 1)
        started = time.monotonic()
        replies = self._read(
            [
                command
                for key in keys
                for command in (("EXISTS", key), ("STRLEN", key), ("GETRANGE", key, 0, share - 1))
            ]
        )
        chunks: dict[str, list[bytes]] = {}
        unfinished: dict[str, tuple[int, int]] = {}  # The key's next offset, and its length.
        for index, key in enumerate(keys):
            exists, length, start = replies[3 * index : 3 * index + 3]
            if exists:
                chunks[key] = [start or b""]
                if share < (length or 0) <= limit:
                    unfinished[key] = (share, length)

        budget = _FIRST_ROUND_BYTES
        while unfinished:
            progress()
            quick = time.monotonic() - started < _QUICK_ROUND_SECONDS
            budget = min(4 * budget, _LARGEST_ROUND_BYTES) if quick else budget // 2
            budget = max(budget, _FIRST_ROUND_BYTES)
            share, started = _share(budget, len(unfinished)), time.monotonic()
            ranges = [("GETRANGE", key, at, at + share - 1) for key, (at, _) in unfinished.items()]
            for key, chunk in zip(list(unfinished), self._read(ranges), strict=True):
                at, length = unfinished.pop(key)
                if not chunk:  # Evicted between two rounds.
                    del chunks[key]
                    continue
                chunks[key].append(chunk)
                if at + share < length:
                    unfinished[key] = (at + share, length)
        return [b"".join(chunks[key]) if key in chunks else None for key in keys]

    def put(self, key: str, value: bytes, ttl: int | None) -> None:
        self._write([("SET", key, value, *(("EX", ttl) if ttl else ()))])

    def touch(self, keys: Sequence[str], ttl: int | None) -> list[bool]:
        remaining = self._read([("TTL", key) for key in keys])  # -2: no key; -1: no expiry.
        # A fleet that starts together then sends one write per key, not one per machine.
        enough = ttl - min(_REFRESH_AT_MOST_EVERY_SECONDS, ttl // 10) if ttl else float("inf")
        self._write(
            [
                ("EXPIRE", key, ttl) if ttl else ("PERSIST", key)
                for key, seconds in zip(keys, remaining, strict=True)
                if 0 <= seconds < enough
            ]
        )
        return [seconds != -2 for seconds in remaining]

    def delete(self, keys: Sequence[str]) -> None:
        self._write([("UNLINK", key) for key in keys])

    def add_member(self, key: str, member: str, limit: int, ttl: int | None) -> None:
        (before,) = self._read([("TTL", key)])
        commands: list[tuple[Any, ...]] = [
            ("ZADD", key, time.time(), member),
            ("ZREMRANGEBYRANK", key, 0, -limit - 1),
        ]
        if not ttl:
            commands.append(("PERSIST", key))
        elif before != -1 and before < ttl:
            commands.append(("EXPIRE", key, ttl))
        if None in self._write(commands):  # Something else is under the index's name.
            self._write([("UNLINK", key), *commands, *([("EXPIRE", key, ttl)] if ttl else [])])

    def members(self, key: str, limit: int) -> list[str]:
        (found,) = self._read([("ZREVRANGE", key, 0, limit - 1)])
        return [member.decode("ascii", "replace") for member in found or ()]

    def close(self) -> None:
        self._client.close()

    def _read(self, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
        with self._explained(writing=False):
            return self._run(commands)

    def _write(self, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
        with self._explained(writing=True):
            return self._run(commands)

    def _run(self, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
        """One round trip. A key of the wrong type answers None."""
        pipeline = self._client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception) and not is_wrong_type(reply):
                raise reply
        return [None if isinstance(reply, Exception) else reply for reply in replies]

    @contextlib.contextmanager
    def _explained(self, *, writing: bool) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - redis-py has no single base class
            fault: StoreError = explain(error, self._address, writing=writing)
            raise fault from None


def _share(budget: int, keys: int) -> int:
    return max(budget // keys, 1024)
