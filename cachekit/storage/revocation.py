"""The marks that keep a deleted entry from coming back from a machine's disk.

A mark voids every copy of its entry that a disk has got before. It says nothing of what is in the
store, so a new compile of the same key is stored and served as usual. No clocks are compared: a
disk notes the marks under which it got a copy, and the copy is good while they are the same.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from cachekit.api.store import Store
from cachekit.errors import StoreError
from cachekit.format import hints
from cachekit.format.key import Key, digest
from cachekit.storage.remote import RemoteStore
from cachekit.util.deadline import StoreThread

Marks = Mapping[str, float]

MOST_MARKS = 1024  # Beyond so many, one mark for all entries takes their place.
_ALL = "all"
_ATTEMPTS = 4


def name_of_marks(namespace: str) -> str:
    return hints.name(namespace, "revoked")


def read(store: Store, namespace: str) -> Marks:
    return store.members([name_of_marks(namespace)], hints.MAX_MANIFEST_MEMBERS)[0]


def generation(marks: Marks, key: Key) -> str:
    """Return a text that changes whenever `key` is revoked. It is empty if it never was."""
    times = [marks.get(hints.manifest_member(key)), marks.get(_ALL)]
    return digest(repr(times))[:16] if any(times) else ""


def merged(kept: Marks, found: Marks) -> Marks:
    """What a disk goes by. It forgets no mark, since the store may lose them or be replaced."""
    if _ALL in found and found[_ALL] != kept.get(_ALL):
        return found  # A new mark for all entries makes the older marks needless.
    return {**kept, **found}


@contextlib.contextmanager
def revoking(store: Store, namespace: str, keys: Iterable[Key] | None) -> Iterator[None]:
    """Wrap the deletion of `keys`, or with None of all entries.

    The first marks stop uploads. The second void what was fetched in between.
    """
    members = [_ALL] if keys is None else [hints.manifest_member(key) for key in keys]
    with contextlib.suppress(StoreError):  # A full store takes no mark, but it can still delete.
        mark(store, namespace, members)
    yield
    try:
        mark(store, namespace, members)
    except StoreError as fault:
        cause = f"the entries are deleted, but disks may still serve their copies: {fault}"
        remedy = f"{fault.remedy}. Then evict them again, by their whole keys or with --all"
        raise StoreError(cause, remedy, writes_only=True) from None


def mark(store: Store, namespace: str, members: list[str]) -> None:
    name, before = name_of_marks(namespace), read(store, namespace)
    if len({*before, *members}) > MOST_MARKS:
        members = [_ALL]
    for _ in range(_ATTEMPTS):  # A store may drop a hint when writers race.
        store.add_members({name: members}, hints.MAX_MANIFEST_MEMBERS, None)
        after = read(store, namespace)
        if all(after.get(member) not in (None, before.get(member)) for member in members):
            break
    else:
        raise StoreError(
            "it did not record the revocation", "Wait for other evictions to end", writes_only=True
        )
    if members == [_ALL] and (covered := [member for member in before if member != _ALL]):
        store.remove_members({name: covered})


class EarlyRead(StoreThread):
    """Reads sets in the background. `sets` stays None if that fails."""

    def __init__(self, read_sets: Callable[[], list[dict[str, float]]]) -> None:
        super().__init__(self._read)
        self._read_sets = read_sets
        self.sets: list[dict[str, float]] | None = None

    def _read(self) -> None:
        with contextlib.suppress(Exception):  # The first lookup meets the same fault, and says so.
            self.sets = self._read_sets()


class Revocations:
    """The marks as this process found them. They come with its first read of the store.

    `remember` adds them to those that this disk has met, and returns all.
    """

    def __init__(
        self,
        namespace: str,
        remote: Callable[[], RemoteStore],
        remember: Callable[[Marks], Marks],
    ) -> None:
        self._name, self._remote, self._remember = name_of_marks(namespace), remote, remember
        self._marks: Marks | None = None
        self._early: EarlyRead | None = None

    def read_beside(self, store: Store, names: Sequence[str]) -> list[dict[str, float]]:
        """Return these sets, and learn the marks in the same round trip."""
        if self._marks is None:
            try:
                *sets, marks = store.members([*names, self._name], hints.MAX_MANIFEST_MEMBERS)
            except StoreError as fault:
                if not (fault.some_keys and names):
                    raise
            else:
                self._marks = self._remember(marks)
                return sets
        return store.members(names, hints.MAX_MANIFEST_MEMBERS) if names else []

    def read_early(self, store: Store, names: Sequence[str] = ()) -> EarlyRead:
        reading = EarlyRead(lambda: self.read_beside(store, names))
        reading.start()
        self._early = self._early or reading
        return reading

    @property
    def are_known(self) -> bool:
        return self._marks is not None

    def generation(self, key: Key) -> str:
        return generation(self.marks(), key)

    def marks(self) -> Marks:
        """The first call may wait for the store."""
        if self._marks is None:
            with contextlib.suppress(StoreError):  # It has been reported.
                self._remote().read(self._wait, repeatable=False)
        if self._marks is None:
            self._marks = self._remember({})
        return self._marks

    def _wait(self, store: Store, _: object) -> list[dict[str, float]]:
        if self._early:
            self._early.join()
        return self.read_beside(store, [])
