"""A store in a bucket, where each request is slow and costs money.

An entry is one object. The variants of a key are found by listing it, so they need no index and no
race can lose one. Leases and the other sets are changed by conditional writes, and so is the index
in a bucket that can list only whole folders.
"""

import contextlib
import functools
import json
import math
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from cachekit import Key, Store, StoreError
from cachekit.provisional import STORABLE, PartialRead, StoreThread, hint_purpose
from cachekit_plugins.stores import hint_documents
from cachekit_plugins.stores.bucket import bucket_uses
from cachekit_plugins.stores.bucket.bucket_client import ABSENT, BucketClient
from cachekit_plugins.stores.bucket.bucket_objects import Objects
from cachekit_plugins.stores.bucket.throttling import Throttled
from cachekit_plugins.stores.hint_documents import Document, Members

_COUNTER_SHARDS = 16  # A fleet that starts together would otherwise race for one object.
_KNOWN_SECONDS = 300.0  # For so long, an object that was read or written is taken to exist.
_FIRST_READ_BYTES = 16 << 20
_LEASE_ATTEMPTS = 4
_NEVER = "never"  # This member of a `use` hint says that a job wants the entry for ever.


class BucketStore(Store):
    """The store for an `s3://`, `gs://` or `az://` URL. It gives no object a lifetime."""

    latency_seconds = 0.5
    batches_hints = True
    sign_in_seconds = 15.0

    def __init__(self, client: BucketClient, prefix: str) -> None:
        self._client, self._prefix = client, prefix
        self._objects = Objects(client, prefix)
        self._uses = bucket_uses.Uses(self._objects)
        self._own_shard = random.SystemRandom().randrange(_COUNTER_SHARDS)
        self._known: dict[str, float] = {}
        self._contested: set[str] = set()
        self._has_new_variant = False
        self._listed: dict[str, tuple[int, float]] = {}

    def sign_in(self) -> None:
        with self._explained(writing=False):
            self._client.sign_in()

    def restricts_writers(self) -> bool:
        return self._client.restricts_writers()

    def without_credentials(self) -> Store | None:
        client = self._client.without_credentials()
        return BucketStore(client, self._prefix) if client else None

    def get(
        self, keys: Sequence[str], limit: int, progress: Callable[[], None]
    ) -> list[bytes | None]:
        values: dict[str, bytes | None] = {}

        def get_one(key: str) -> None:
            # A first read is bounded, so that little is downloaded of an oversized value.
            found = self._objects.read(key, min(limit + 1, _FIRST_READ_BYTES), progress)
            if found and len(found.data) < found.size <= limit:
                del found
                found = self._objects.read(key, limit + 1, progress)
            self._note(key, exists=found is not None)
            progress()
            values[key] = found and found.data

        with self._explained(writing=False):
            try:
                self._objects.in_parallel(get_one, keys)
            except Throttled as throttled:
                fault = PartialRead(str(throttled))
                fault.values = values
                raise fault from None
        return [values[key] for key in keys]

    def put(self, key: str, value: bytes, ttl: int | None) -> None:
        with self._explained(writing=True):
            self._objects.write(key, value)
        self._note(key, exists=True)
        self._has_new_variant |= bool((entry := Key.parse(key)) and entry.variant)

    def delete(self, keys: Sequence[str]) -> None:
        with self._explained(writing=True):
            self._uses.remove({key: None for key in keys if hint_purpose(key) == "use"})
            self._edit(filter(hint_documents.related_document, keys), lambda d, k: d.pop(k, None))
            self._objects.in_parallel(
                self._objects.delete, [key for key in keys if self._is_an_object(key)]
            )
        for key in keys:
            self._note(key, exists=False)

    def scan(self, prefix: str) -> Iterator[str]:
        self._uses.forget()
        listed_uses = set()
        with self._explained(writing=False):
            for key, size, modified in self._objects.list(prefix):
                if bucket_uses.is_record(key):
                    if (namespace := key.rpartition(":")[0]) not in listed_uses:
                        listed_uses.add(namespace)
                        yield from self._uses.keys(key)
                elif hint_documents.is_related_document(key):
                    yield from self._objects.document(key)
                elif STORABLE.fullmatch(key):
                    self._listed[key] = (size, modified)
                    yield key

    def peek(self, keys: Sequence[str], length: int) -> list[tuple[bytes, int] | None]:
        with self._explained(writing=False):
            found = self._objects.in_parallel(
                functools.partial(self._objects.read, length=length), keys
            )
        return [start and (start.data, start.size) for start in found]

    def listed(self, keys: Sequence[str]) -> list[tuple[int, float] | None]:
        return list(map(self._listed.get, keys))

    def lifetimes(self, keys: Sequence[str]) -> list[float]:
        hints = [entry.hint("use") if (entry := Key.parse(key)) else "" for key in keys]
        with self._explained(writing=False):
            return [math.inf if it and _NEVER in self._uses.members(it) else 0 for it in hints]

    def touch(self, keys: Sequence[str], ttl: int | None) -> list[bool]:
        recently = time.monotonic() - _KNOWN_SECONDS
        unknown = [key for key in keys if self._known.get(key, -math.inf) < recently]
        gone = {k for k, start in zip(unknown, self.peek(unknown, 1), strict=True) if start is None}
        return [key not in gone for key in keys]

    def members(self, keys: Sequence[str], limit: int) -> list[dict[str, float]]:
        with self._explained(writing=False):
            sets = {key: self._uses.members(key) for key in keys if hint_purpose(key) == "use"}
            others = [key for key in keys if key not in sets]
            sets.update(
                zip(others, self._objects.in_parallel(self._members_of, others), strict=True)
            )
        return [hint_documents.newest(sets[key], limit) for key in keys]

    def add_members(
        self, additions: Mapping[str, Sequence[str]], limit: int, ttl: int | None
    ) -> None:
        def add(document: Document, key: str) -> None:
            # A hit need not move an entry to the front of the sets that only `explain` reads.
            fresh = math.inf if hint_documents.related_document(key) else 0
            hint_documents.add(document, key, additions[key], limit, fresh)

        never = [_NEVER] if ttl is None else []
        uses = {k: [*names, *never] for k, names in additions.items() if hint_purpose(k) == "use"}
        # A start that only hits need not find out whether this bucket has indexes.
        keys = [k for k in additions if self._has_new_variant or hint_purpose(k) != "variants"]
        with self._explained(writing=True):
            self._uses.add(uses)
            self._edit(keys, add, can_wait=True)

    def remove_members(self, removals: Mapping[str, Sequence[str]]) -> None:
        with self._explained(writing=True):
            self._uses.remove(
                {k: names for k, names in removals.items() if hint_purpose(k) == "use"}
            )
            self._edit(
                removals, lambda found, key: hint_documents.remove(found, key, removals[key])
            )

    def counts(self, key: str) -> dict[str, float]:
        total = Counter[str]()
        with self._explained(writing=False):
            shards = _shards_of(key)
            for name, document in zip(
                shards, self._objects.in_parallel(self._objects.document, shards), strict=True
            ):
                total.update(document.get(name, {}))
        return dict(total)

    def add_counts(self, key: str, amounts: Mapping[str, float], ttl: int | None) -> None:
        shards = _shards_of(key)
        shard = shards[self._own_shard % len(shards)]  # What is postponed goes with its next write.
        with self._explained(writing=True):
            add = functools.partial(hint_documents.add_counts, key=shard, amounts=amounts)
            self._objects.update(shard, add, is_patient=False)

    def lease(self, key: str, holder: str, seconds: float) -> str:
        """The object names its holder and when it lapses, by the holder's clock."""
        with self._explained(writing=True):
            # Most leases are free. One that was not is read first, since a read costs less.
            current, version = (
                self._read_lease(key, seconds) if key in self._contested else ("", ABSENT)
            )
            self._contested.add(key)
            for _ in range(_LEASE_ATTEMPTS):
                if current and current != holder:
                    break
                content = json.dumps([holder, time.time() + seconds]).encode()
                with contextlib.suppress(Throttled):  # Another machine may have just taken it.
                    if self._objects.write(key, content, version, is_patient=False):
                        return holder
                current, version = self._read_lease(key, seconds)
        return current or holder

    def release(self, key: str, holder: str) -> None:
        self._contested.discard(key)
        with self._explained(writing=True):
            current, version = self._read_lease(key, math.inf)
            try:
                if current == holder:
                    self._objects.delete(key, version, is_patient=False)
            except Throttled:  # It was taken under a second ago, and uploads must not wait for it.
                StoreThread(functools.partial(self._release_later, key, version)).start()

    def _release_later(self, key: str, version: str) -> None:
        with contextlib.suppress(Exception):  # Then it lapses.
            self._objects.delete(key, version)

    def describe(self) -> dict[str, str]:
        expiry = (
            "by the bucket's lifecycle rule, or by `cachekit evict`; CACHEKIT_TTL has no effect"
        )
        return {"type": self._client.service, "expiry": expiry}

    def close(self) -> None:
        self._client.close()

    def _read_lease(self, key: str, seconds: float) -> tuple[str, str]:
        """Return its holder, or nobody if it has lapsed or is no real lease, and its version."""
        found = self._objects.read(key, 1024)
        if found is None:
            return "", ABSENT
        with contextlib.suppress(ValueError, TypeError):
            holder, lapses = json.loads(found.data)
            if 0 < lapses - time.time() <= 10 * seconds:
                return str(holder), found.version
        return "", found.version

    def _members_of(self, key: str) -> Members:
        if hint_purpose(key) == "variants":
            start = key.replace(":hint:variants:", ":") + "."
            if (found := self._objects.list_quickly(start)) is not None:
                return {it.name.removeprefix(start): it.modified for it in found}
        members = self._objects.document(hint_documents.related_document(key) or key).get(key, {})
        self._note(key, exists=bool(members))
        return members

    def _edit(
        self,
        keys: Iterable[str],
        edit: Callable[[Document, str], object],
        *,
        can_wait: bool = False,
    ) -> None:
        """Change each document once, however many of these sets it holds."""
        documents: dict[str, list[str]] = {}
        for key in keys:
            if self._is_an_object(key) or hint_documents.related_document(key):
                documents.setdefault(hint_documents.related_document(key) or key, []).append(key)

        def edit_all(name: str, document: Document) -> None:
            for key in documents[name]:
                edit(document, key)
            hint_documents.drop_oldest_sets(document)

        def update(name: str) -> None:
            is_patient = not can_wait or hint_purpose(name) in ("revoked", "variants")
            self._objects.update(name, functools.partial(edit_all, name), is_patient=is_patient)

        self._objects.in_parallel(update, list(documents))

    def _is_an_object(self, key: str) -> bool:
        if hint_purpose(key) == "variants":
            return not self._objects.lists_any_prefix()
        return hint_purpose(key) != "use" and not hint_documents.related_document(key)

    def _note(self, key: str, *, exists: bool) -> None:
        self._listed.pop(key, None)
        if exists:
            self._known[key] = time.monotonic()
        else:
            self._known.pop(key, None)

    @contextlib.contextmanager
    def _explained(self, *, writing: bool) -> Iterator[None]:
        try:
            yield
        except (StoreError, MemoryError):
            raise
        except Exception as error:  # noqa: BLE001 - the libraries have no single base class
            raise self._client.explain(error, writing=writing) from None


def _shards_of(key: str) -> list[str]:
    is_fleets = hint_purpose(key) == "counters"
    return [f"{key}:{number}" for number in range(_COUNTER_SHARDS)] if is_fleets else [key]
