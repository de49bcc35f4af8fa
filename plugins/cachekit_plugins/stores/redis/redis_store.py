"""Redis and Valkey. Every command touches one key, and none is linear in the size of the store."""

import contextlib
import functools
import io
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cachekit import Store, StoreError
from cachekit.provisional import ValueTooLarge
from cachekit_plugins.stores.redis.redis_cluster import Command
from cachekit_plugins.stores.redis.redis_faults import explain, is_wrong_type
from cachekit_plugins.stores.redis.redis_servers import Servers
from cachekit_plugins.stores.redis.redis_url import RedisAddress

# Values are read in rounds of a bounded size. That tells a slow link from a dripping server, and
# refuses an oversized value before it is in memory.
_FIRST_ROUND_BYTES = 256 * 1024
_LARGEST_ROUND_BYTES = 8 * 1024 * 1024
_QUICK_ROUND_SECONDS = 0.2
_IDENTIFYING_BYTES = 4096  # An entry starts with its header, which says when it was made.
_REFRESH_AT_MOST_EVERY_SECONDS = 3600
_SMALLEST_BULK_LIMIT = 1 << 20  # No server's proto-max-bulk-len is lower.
_LARGEST_SHARE_OF_MEMORY = 0.125
_NO_KEY, _NO_EXPIRY = -2, -1  # These are the special answers of TTL.
_FROM_INFO = ("redis_mode", "server_mode", "role", "maxmemory", "maxmemory_policy", "used_memory")


class RedisStore(Store):
    """The store for a Redis or Valkey URL."""

    def __init__(self, address: RedisAddress, client: Any = None) -> None:
        self._address = address
        self._servers = Servers(address, client)

    def get(
        self, keys: Sequence[str], limit: int, progress: Callable[[], None]
    ) -> list[bytes | None]:
        if not keys:
            return []
        share = min(_share(_FIRST_ROUND_BYTES, len(keys)), limit + 1)
        started = time.monotonic()
        values: dict[str, io.BytesIO] = {}
        starts: dict[str, bytes] = {}
        # This holds each key's next offset, and its length.
        unfinished: dict[str, tuple[int, int]] = {}
        replaced = []  # These were overwritten or evicted between two of our commands.
        for key, found in zip(keys, self.peek(keys, share), strict=True):
            if found is not None:
                values.setdefault(key, io.BytesIO()).write(found[0])
                starts[key] = found[0][:_IDENTIFYING_BYTES]
                if len(found[0]) != min(share, found[1]):
                    replaced.append(key)
                elif share < found[1] <= limit:
                    unfinished[key] = (share, found[1])

        budget = _FIRST_ROUND_BYTES
        while unfinished:
            progress()
            quick = time.monotonic() - started < _QUICK_ROUND_SECONDS
            budget = min(4 * budget, _LARGEST_ROUND_BYTES) if quick else budget // 2
            budget = max(budget, _FIRST_ROUND_BYTES)
            ranges, started = _next_ranges(unfinished, budget), time.monotonic()
            for (_, key, _, last), (chunk, start_now, length_now) in zip(
                ranges, self._read_with_identity(ranges, starts), strict=True
            ):
                _, length = unfinished.pop(key)
                values[key].write(chunk or b"")
                if (start_now, length_now) != (starts[key], length):
                    replaced.append(key)
                elif last + 1 < length:
                    unfinished[key] = (last + 1, length)
        for key in replaced:
            progress()
            del values[key]
            if found := self.peek([key], limit + 1)[0]:  # A single command cannot be torn.
                values[key] = io.BytesIO(found[0])
        return [values[key].getvalue() if key in values else None for key in keys]

    def put(self, key: str, value: bytes, ttl: int | None) -> None:
        if len(value) > _SMALLEST_BULK_LIMIT and len(value) > (most := self._largest_value):
            cause = f"a value of {len(value)} bytes would push out much of what the server holds"
            raise ValueTooLarge(cause, f"It takes up to {most:.0f}; to store more, raise maxmemory")
        commands = [("TTL", key), ("SET", key, value, *(("EX", ttl) if ttl else ()))]
        try:
            before, _ = self._write(commands)
        except StoreError as fault:
            # A server hangs up on a value over its limit. If it still answers, that was the cause.
            is_hang_up = "bulk length" in str(fault) or not (fault.writes_only or fault.some_keys)
            if len(value) <= _SMALLEST_BULK_LIMIT or not is_hang_up:
                raise
            self._read([("TTL", key)])
            cause = f"the server refused a value of {len(value)} bytes"
            remedy = "Raise its proto-max-bulk-len and client-query-buffer-limit, or any proxy's"
            raise ValueTooLarge(cause, remedy) from None
        # SET has replaced the lifetime too, and a longer one that another job gave must stand.
        if ttl and before == _NO_EXPIRY:
            self._write([("PERSIST", key)])
        elif ttl and before > ttl:
            self._write([("EXPIRE", key, before)])

    def delete(self, keys: Sequence[str]) -> None:
        self._write([("UNLINK", key) for key in keys])

    def scan(self, prefix: str) -> Iterator[str]:
        pattern = re.sub(r"[\\*?\[\]^]", r"\\\g<0>", prefix) + "*"
        with self._explained(writing=False):
            for server in self._servers.primaries():
                for key in server.scan_iter(match=pattern, count=2000):
                    if key.isascii():
                        yield key.decode()

    def restricts_writers(self) -> bool:
        return self._address.has_credentials or self._address.is_local

    def without_credentials(self) -> Store:
        return RedisStore(self._address.anonymous())

    def peek(self, keys: Sequence[str], length: int) -> list[tuple[bytes, int] | None]:
        # In this order, a key that is evicted or made between two of them shows as absent.
        asked = [
            [("STRLEN", key), ("EXISTS", key), ("GETRANGE", key, 0, length - 1)] for key in keys
        ]
        replies = self._read([command for commands in asked for command in commands])
        return [
            (start or b"", size or 0) if exists and bool(size) == bool(start) else None
            for size, exists, start in zip(replies[::3], replies[1::3], replies[2::3], strict=True)
        ]

    def touch(self, keys: Sequence[str], ttl: int | None) -> list[bool]:
        remaining = self._read([("TTL", key) for key in keys])
        self._write(
            [
                command
                for key, seconds in zip(keys, remaining, strict=True)
                if seconds != _NO_KEY
                for command in _prolong(key, seconds, ttl)
            ]
        )
        return [seconds != _NO_KEY for seconds in remaining]

    def lifetimes(self, keys: Sequence[str]) -> list[float]:
        remaining = self._read([("TTL", key) for key in keys])
        return [math.inf if seconds == _NO_EXPIRY else max(seconds, 0) for seconds in remaining]

    def members(self, keys: Sequence[str], limit: int) -> list[dict[str, float]]:
        replies = self._read([("ZREVRANGE", key, 0, limit - 1, "WITHSCORES") for key in keys])
        return [_numbers_by_name(reply) for reply in replies]

    def add_members(
        self, additions: Mapping[str, Sequence[str]], limit: int, ttl: int | None
    ) -> None:
        now = time.time()
        self._update(
            {
                key: [
                    ("ZADD", key, *(part for member in members for part in (now, member))),
                    ("ZREMRANGEBYRANK", key, 0, -limit - 1),
                ]
                for key, members in additions.items()
            },
            ttl,
        )

    def remove_members(self, removals: Mapping[str, Sequence[str]]) -> None:
        self._write([("ZREM", key, *members) for key, members in removals.items() if members])

    def counts(self, key: str) -> dict[str, float]:
        return _numbers_by_name(self._read([("HGETALL", key)])[0])

    def add_counts(self, key: str, amounts: Mapping[str, float], ttl: int | None) -> None:
        self._update({key: [("HINCRBYFLOAT", key, *pair) for pair in amounts.items()]}, ttl)

    def lease(self, key: str, holder: str, seconds: float) -> str:
        # A Lua script would need more rights. A race costs only a second compile.
        milliseconds = int(seconds * 1000)
        take: Command = ("SET", key, holder, "PX", milliseconds)
        taken, current, left = self._write(
            [(*take, "NX"), ("GETRANGE", key, 0, 255), ("PTTL", key)]
        )
        if taken:
            return holder
        current = (current or b"").decode("ascii", "replace")
        # A value that would not expire in time is not a real lease.
        if current == holder or left == _NO_EXPIRY or left > 10 * milliseconds:
            self._write([take])
            return holder
        return str(current)

    def release(self, key: str, holder: str) -> None:
        if self._read([("GETRANGE", key, 0, 255)]) == [holder.encode()]:
            self.delete([key])

    def describe(self) -> dict[str, str]:
        with self._explained(writing=False):
            info = self._servers.primaries()[0].info()
        server = info.get("server_name", "redis")
        facts = {name: str(info[name]) for name in _FROM_INFO if name in info}
        return {"type": f"{server} {info.get(f'{server}_version')}", **facts}

    def close(self) -> None:
        self._servers.close()

    @functools.cached_property
    def _largest_value(self) -> float:
        """While a server receives a value it holds it twice, and evicts others to make room."""
        limits = []
        with contextlib.suppress(StoreError), self._explained(writing=False):  # INFO needs a right.
            limits = [
                server.info("memory").get("maxmemory") for server in self._servers.primaries()
            ]
        return float(min(filter(None, limits), default=math.inf) * _LARGEST_SHARE_OF_MEMORY)

    def _read_with_identity(
        self, ranges: Sequence[Command], starts: Mapping[str, bytes]
    ) -> list[Any]:
        """Each range, and after it the start and the length that its value has by then."""
        commands = [
            command
            for read in ranges
            for command in (
                read,
                ("GETRANGE", read[1], 0, len(starts[read[1]]) - 1),
                ("STRLEN", read[1]),
            )
        ]
        replies = self._read(commands)
        return list(zip(replies[::3], replies[1::3], replies[2::3], strict=True))

    def _update(self, commands: Mapping[str, list[Command]], ttl: int | None) -> None:
        """Run each key's commands, prolong its life, and replace what is of another type."""
        remaining = self._read([("TTL", key) for key in commands])
        batch = [
            command
            for (key, of_key), seconds in zip(commands.items(), remaining, strict=True)
            for command in (*of_key, *_prolong(key, seconds, ttl))
        ]
        replies = self._write(batch)
        for key in {command[1] for command, r in zip(batch, replies, strict=True) if r is None}:
            self._write([("UNLINK", key), *commands[key], *_prolong(key, _NO_KEY, ttl)])

    def _read(self, commands: Sequence[Command]) -> list[Any]:
        with self._explained(writing=False):
            return self._run(commands)

    def _write(self, commands: Sequence[Command]) -> list[Any]:
        with self._explained(writing=True):
            return self._run(commands)

    def _run(self, commands: Sequence[Command]) -> list[Any]:
        """One round trip. A key of the wrong type answers None."""
        replies = self._servers.run(commands) if commands else []
        for reply in replies:
            if isinstance(reply, Exception) and not is_wrong_type(reply):
                raise reply
        return [None if isinstance(reply, Exception) else reply for reply in replies]

    @contextlib.contextmanager
    def _explained(self, *, writing: bool) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:  # noqa: BLE001 - redis-py has no single base class
            raise explain(error, self._address, writing=writing) from None


def _share(budget: int, keys: int) -> int:
    return max(budget // keys, 1024)


def _next_ranges(unfinished: Mapping[str, tuple[int, int]], budget: int) -> list[Command]:
    ranges: list[Command] = []
    for key, (at, length) in unfinished.items():
        if size := min(length - at, budget):
            ranges.append(("GETRANGE", key, at, at + size - 1))
            budget -= size
    return ranges


def _prolong(key: str, remaining: int, ttl: int | None) -> list[Command]:
    """Extend a life, and never shorten it. A fresh key is left alone, to spare writes."""
    if remaining == _NO_EXPIRY:
        return []
    if ttl is None:
        return [] if remaining == _NO_KEY else [("PERSIST", key)]
    is_fresh = remaining >= ttl - min(_REFRESH_AT_MOST_EVERY_SECONDS, ttl // 10)
    return [] if is_fresh else [("EXPIRE", key, ttl)]


def _numbers_by_name(reply: Any) -> dict[str, float]:
    """Read a map, a list of pairs or a flat list, depending on the command and on redis-py."""
    items = list(reply.items()) if isinstance(reply, dict) else list(reply or ())
    if items and isinstance(items[0], bytes):
        items = list(zip(items[::2], items[1::2], strict=True))
    numbers = {}
    for name, number in items:
        with contextlib.suppress(ValueError):
            numbers[name.decode("ascii")] = float(number)
    return numbers
