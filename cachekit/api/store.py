"""What a store must do. It only moves bytes: seals, modes and deadlines live above it."""

import abc
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

_RECORD_BYTES = 1 << 20


class Store(abc.ABC):
    """Named values, and the small records that serve as hints: sets, counts and leases.

    Only `get`, `put`, `delete` and `scan` have to be written. The rest is built on them here, in a
    way that can lose a hint when machines race; a store that can do better overrides it.

    Keys and members are ASCII letters, digits and `%._:-`. Methods are called from several threads
    at once. Any key may vanish at any moment. `ttl` is the seconds for which a key is wanted after
    its last use, or None for ever. A failure raises `StoreError`.
    """

    # A small call to a healthy store may take this long. It does not count against the timeout.
    latency_seconds: float = 0.05
    # If each write costs money, uses and counters are collected and written in a few large calls.
    batches_hints: bool = False
    # If this is set, `sign_in` is called first, and may take so long.
    sign_in_seconds: float = 0.0

    @abc.abstractmethod
    def get(
        self, keys: Sequence[str], limit: int, progress: Callable[[], None]
    ) -> list[bytes | None]:
        """The value of each key, or None. This must write nothing.

        Of a value over `limit` bytes, a prefix is enough; of one that is not bytes, return `b""`.
        Call `progress` after each 256 kB or more of a long transfer, which renews its deadline.
        """

    @abc.abstractmethod
    def put(self, key: str, value: bytes, ttl: int | None) -> None:
        """Replace whatever is under `key`, so that no reader sees a part of `value`.

        If the key already has a longer life than `ttl`, it keeps that.
        """

    @abc.abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Remove whatever exists among `keys`."""

    @abc.abstractmethod
    def scan(self, prefix: str) -> Iterator[str]:
        """Each key that starts with `prefix`, at least once. Jobs never call this."""

    def sign_in(self) -> None:  # noqa: B027 - optional
        """Obtain credentials. Other calls must do so too, if they come first."""

    def restricts_writers(self) -> bool:
        """Whether only some can write to it. If not, a job needs a secret to use it.

        It is asked once, before any other call.
        """
        return False

    def without_credentials(self) -> "Store | None":
        """The same store as a stranger reaches it. `cachekit doctor` tries to write to that."""
        return None

    def peek(self, keys: Sequence[str], length: int) -> list[tuple[bytes, int] | None]:
        """The first `length` bytes and the size of each value, or None."""
        values = self.get(keys, 2**31 - 1, lambda: None)
        return [None if value is None else (value[:length], len(value)) for value in values]

    def listed(self, keys: Sequence[str]) -> list[tuple[int, float] | None]:
        """The size of each value and when it was written, if a `scan` has told. Else None."""
        return [None] * len(keys)

    def lifetimes(self, keys: Sequence[str]) -> list[float]:
        """The seconds for which each key is wanted: infinite for ever, and 0 if it is not known."""
        return [0] * len(keys)

    def touch(self, keys: Sequence[str], ttl: int | None) -> list[bool]:
        """Record a use of each key, never shortening its life, and tell which exist."""
        return [value is not None for value in self.get(keys, 1, lambda: None)]

    def members(self, keys: Sequence[str], limit: int) -> list[dict[str, float]]:
        """Return up to `limit` members of each set, newest first, with the time each was added."""
        return [_newest(record, limit) for record in self._records(keys)]

    def add_members(
        self, additions: Mapping[str, Sequence[str]], limit: int, ttl: int | None
    ) -> None:
        """Add members to each set, or make them new again. Drop the oldest beyond `limit`."""
        for (key, names), record in zip(
            additions.items(), self._records(list(additions)), strict=True
        ):
            self._put_record(key, _newest(record | dict.fromkeys(names, time.time()), limit), ttl)

    def remove_members(self, removals: Mapping[str, Sequence[str]]) -> None:
        """A set with no members left is gone."""
        for (key, names), record in zip(
            removals.items(), self._records(list(removals)), strict=True
        ):
            if rest := {name: added for name, added in record.items() if name not in names}:
                self._put_record(key, rest, None)
            else:
                self.delete([key])

    def counts(self, key: str) -> dict[str, float]:
        return self._records([key])[0]

    def add_counts(self, key: str, amounts: Mapping[str, float], ttl: int | None) -> None:
        before = self.counts(key)
        self._put_record(
            key, before | {n: before.get(n, 0) + more for n, more in amounts.items()}, ttl
        )

    def lease(self, key: str, holder: str, seconds: float) -> str:
        """Take the lease if it is free, or renew it if it is `holder`'s. Return whose it is.

        A store without leases grants each, and then every machine that misses compiles.
        """
        return holder

    def release(self, key: str, holder: str) -> None:  # noqa: B027 - optional
        """End the lease, if it is `holder`'s."""

    def describe(self) -> dict[str, str]:
        """Facts for `cachekit doctor`."""
        return {}

    def close(self) -> None:  # noqa: B027 - optional
        """Release connections, and so end the calls that are stuck on them."""

    def _records(self, keys: Sequence[str]) -> list[dict[str, float]]:
        return [_parse_record(value) for value in self.get(keys, _RECORD_BYTES, lambda: None)]

    def _put_record(self, key: str, record: Mapping[str, float], ttl: int | None) -> None:
        self.put(key, json.dumps(record).encode(), ttl)


def _parse_record(value: bytes | None) -> dict[str, float]:
    """Names and numbers. A hint may be anything at all, and is then taken as empty."""
    try:
        record: Any = json.loads(value or b"{}")
        return {name: float(number) for name, number in record.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        return {}


def _newest(record: Mapping[str, float], limit: int) -> dict[str, float]:
    return dict(sorted(record.items(), key=lambda item: item[1], reverse=True)[:limit])
