"""Objects under a prefix, changed by compare-and-swap, on servers that lack one part or another."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence

from cachekit_plugins.stores import hint_documents
from cachekit_plugins.stores.bucket.bucket_client import ABSENT, BucketClient, Fetched, Listed
from cachekit_plugins.stores.bucket.throttling import Pace, Throttled
from cachekit_plugins.stores.hint_documents import Document

Edit = Callable[[Document], object]

_SWAP_ATTEMPTS = 20
_LONGEST_SWAP_SECONDS = 1.0
_MOST_POSTPONED = 64
_BAD_REQUEST, _NOT_IMPLEMENTED = 400, 501


class Objects:
    """The objects of one store, each named by its key."""

    def __init__(self, client: BucketClient, prefix: str) -> None:
        self._client, self._prefix = client, prefix
        pace = Pace(client.status_of)
        self._send, self.in_parallel = pace.send, pace.in_parallel
        self._checks_writes = self._checks_deletes = True
        self._lists_any_prefix: bool | None = None
        self._postponed: dict[str, list[Edit]] = {}

    def read(
        self, key: str, length: int, progress: Callable[[], None] = lambda: None
    ) -> Fetched | None:
        return self._send(lambda: self._client.read(self._prefix + key, length, progress))

    def write(
        self, key: str, data: bytes, if_version: str | None = None, *, is_patient: bool = True
    ) -> bool:
        def put(version: str | None) -> bool:
            name = self._prefix + key
            return self._send(
                lambda: self._client.write(name, data, version), is_patient=is_patient
            )

        if if_version is None:
            return put(None)
        if self._checks_writes:
            with self._unless_refused_with(_NOT_IMPLEMENTED):
                return put(if_version)
            self._checks_writes = False
        # Two machines may both pass this check. That costs a hint, or a second compile.
        found = self.read(key, 1)
        return (found.version if found else ABSENT) == if_version and put(None)

    def delete(self, key: str, if_version: str | None = None, *, is_patient: bool = True) -> None:
        def remove(version: str | None) -> None:
            name = self._prefix + key
            self._send(lambda: self._client.delete(name, version), is_patient=is_patient)

        if if_version and self._checks_deletes:
            with self._unless_refused_with(_BAD_REQUEST, _NOT_IMPLEMENTED):
                remove(if_version)
                return
            self._checks_deletes = False
        remove(None)

    def list(self, start: str) -> Iterator[Listed]:
        """Where only whole folders can be listed, this costs as much as the whole store."""
        found = self.list_quickly(start)
        return (
            (it for it in self._pages("") if it.name.startswith(start)) if found is None else found
        )

    def list_quickly(self, start: str) -> Iterator[Listed] | None:
        """Return None if the prefix of a listing must end in a slash, as on S3 Express."""
        if self._lists_any_prefix is not False:
            with self._unless_refused_with(*() if self._lists_any_prefix else (_BAD_REQUEST,)):
                found = self._pages(start)
                self._lists_any_prefix = True
                return found
            self._pages("")  # If this is refused too, the prefix was not the cause.
            self._lists_any_prefix = False
        return None

    def lists_any_prefix(self) -> bool:
        if self._lists_any_prefix is None:
            self.list_quickly("cachekit:probe")
        return bool(self._lists_any_prefix)

    def document(self, key: str) -> Document:
        found = self.read(key, hint_documents.LARGEST_BYTES)
        return hint_documents.parse(key, found and found.data) or {}

    def update(self, key: str, edit: Edit, *, is_patient: bool = True) -> None:
        """Edit a document, again if another machine was quicker.

        After a long race, or if it is not the object's turn, the edit waits for the next one.
        """
        edits = [*self._postponed.pop(key, ()), edit]
        give_up = time.monotonic() + _LONGEST_SWAP_SECONDS
        with contextlib.suppress(Throttled):
            for attempt in range(_SWAP_ATTEMPTS):
                if self._swap(key, edits, is_patient):
                    return
                if time.monotonic() > give_up:
                    break
                time.sleep(random.SystemRandom().uniform(0, 0.01 * (attempt + 1)))
        self._postponed[key] = edits[-_MOST_POSTPONED:]

    def _swap(self, key: str, edits: Sequence[Edit], is_patient: bool) -> bool:
        found = self.read(key, hint_documents.LARGEST_BYTES)
        before = found and found.data
        document = hint_documents.parse(key, before) or {}
        for edit in edits:
            edit(document)
        if (after := hint_documents.dump(key, document)) == before:
            return True
        if after is None:
            self.delete(key, is_patient=is_patient)
            return True
        return self.write(key, after, found.version if found else ABSENT, is_patient=is_patient)

    def _pages(self, start: str) -> Iterator[Listed]:
        """The first page is asked for at once, so that a refusal is raised here."""

        def page(token: str | None) -> tuple[Sequence[Listed], str | None]:
            return self._send(lambda: self._client.list(self._prefix + start, token))

        def follow(items: Sequence[Listed], token: str | None) -> Iterator[Listed]:
            while True:
                yield from (it._replace(name=it.name.removeprefix(self._prefix)) for it in items)
                if not token:
                    return
                items, token = page(token)

        return follow(*page(None))

    @contextlib.contextmanager
    def _unless_refused_with(self, *statuses: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._client.status_of(error) not in statuses:
                raise
