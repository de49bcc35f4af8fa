"""What a store must do. It only moves bytes: seals, modes and deadlines live above it."""

from collections.abc import Callable, Sequence
from typing import Protocol


class Store(Protocol):
    """Named values, and small ordered sets of names.

    Keys and members are ASCII letters, digits and `%._:-`. Methods are called from several threads
    at once. Any key may vanish at any moment. `ttl` is the seconds for which a key is wanted after
    its last use, or None for ever. A failure raises `StoreError`.
    """

    def get(
        self, keys: Sequence[str], limit: int, progress: Callable[[], None]
    ) -> list[bytes | None]:
        """The value of each key, or None. This must write nothing.

        Of a value over `limit` bytes, return only a prefix; of one that is not bytes, `b""`. Call
        `progress` after each 256 kB or more of a long transfer, which renews its deadline.
        """

    def put(self, key: str, value: bytes, ttl: int | None) -> None:
        """Replace whatever is under `key`, so that no reader sees a part of `value`."""

    def touch(self, keys: Sequence[str], ttl: int | None) -> list[bool]:
        """Record a use of each key, never shortening its life, and tell which exist."""

    def delete(self, keys: Sequence[str]) -> None:
        """Remove the values and sets that exist among `keys`."""

    def add_member(self, key: str, member: str, limit: int, ttl: int | None) -> None:
        """Make `member` the newest of a set, and drop the oldest beyond `limit`.

        Members that several machines add at once all survive.
        """

    def members(self, key: str, limit: int) -> list[str]:
        """Up to `limit` members of a set, newest first; none if `key` is not a set."""

    def close(self) -> None:
        """Release connections, and so end the calls that are stuck on them."""
