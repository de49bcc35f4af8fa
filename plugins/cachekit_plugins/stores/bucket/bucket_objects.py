"""Objects under a prefix: read side by side, and changed by compare-and-swap."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from cachekit.provisional import StoreThread
from cachekit_plugins.stores import hint_documents
from cachekit_plugins.stores.bucket.bucket_client import (
    ABSENT,
    CONNECTIONS,
    BucketClient,
    Fetched,
    Listed,
)
from cachekit_plugins.stores.hint_documents import Document

T = TypeVar("T")
R = TypeVar("R")

_SWAP_ATTEMPTS = 20
_LONGEST_SWAP_SECONDS = 1.0


def in_parallel(call: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map on daemon threads. An executor's threads would hold up the exit, or refuse to start."""
    results: dict[int, R] = {}
    errors: list[Exception] = []
    pending = enumerate(items)

    def work() -> None:
        for number, item in pending:
            try:
                results[number] = call(item)
            except Exception as error:  # noqa: BLE001 - raised again on the calling thread
                errors.append(error)
            if errors:
                return

    helpers = []
    with contextlib.suppress(RuntimeError):  # No thread starts once Python is shutting down.
        for _ in range(min(len(items), CONNECTIONS) - 1):
            helper = StoreThread(work)
            helper.start()
            helpers.append(helper)
    work()
    for helper in helpers:
        helper.join()
    if errors:
        raise errors.pop()
    return [results[number] for number in range(len(items))]


class Objects:
    """The objects of one store, each named by its key."""

    def __init__(self, client: BucketClient, prefix: str) -> None:
        self._client, self._prefix = client, prefix

    def read(
        self, key: str, length: int, progress: Callable[[], None] = lambda: None
    ) -> Fetched | None:
        return self._client.read(self._prefix + key, length, progress)

    def write(self, key: str, data: bytes, if_version: str | None = None) -> bool:
        return self._client.write(self._prefix + key, data, if_version)

    def delete(self, key: str) -> None:
        self._client.delete(self._prefix + key)

    def list(self, start: str) -> Iterator[Listed]:
        for item in self._client.list(self._prefix + start):
            yield item._replace(name=item.name.removeprefix(self._prefix))

    def document(self, key: str) -> Document:
        found = self.read(key, hint_documents.LARGEST_BYTES)
        return hint_documents.parse(key, found and found.data) or {}

    def update(self, key: str, edit: Callable[[Document], object]) -> None:
        """Edit a document, again if another machine was quicker. A long race loses the hint."""
        give_up = time.monotonic() + _LONGEST_SWAP_SECONDS
        for attempt in range(_SWAP_ATTEMPTS):
            found = self.read(key, hint_documents.LARGEST_BYTES)
            before = found and found.data
            edit(document := hint_documents.parse(key, before) or {})
            after = hint_documents.dump(key, document)
            if after == before:
                return
            if after is None:
                self.delete(key)
                return
            if self.write(key, after, found.version if found else ABSENT):
                return
            if time.monotonic() > give_up:
                return
            time.sleep(random.SystemRandom().uniform(0, 0.01 * (attempt + 1)))
