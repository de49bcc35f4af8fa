"""The interfaces through which a layer uses the cache. `cachekit.engine` implements them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

from cachekit.api.events import Event
from cachekit.api.kind import Kind, Stage
from cachekit.config.settings import Settings
from cachekit.format.entry import Entry, Files
from cachekit.format.key import Key
from cachekit.util.reasons import Miss

T = TypeVar("T")


@dataclass(frozen=True)
class Snapshot:
    """An artifact's files, with a count of the handles that were stripped from it, by rule."""

    files: Files
    stripped: Mapping[str, int] = field(default_factory=dict)
    inputs: Mapping[str, str] | None = None  # `explain` compares a miss's `key_inputs` with these.
    parts: Sequence[Key] = ()  # Loading this entry loads these, so they are prefetched.


class Claim(Protocol):
    """One artifact, from its lookup to its save. Entering it opens a lease scope, and begins."""

    # This is None if caches are switched off, or its facts are not known. Once a variant has been
    # restored or stored, it is that variant's key.
    key: Key | None
    hit: bool
    value: Any  # This is what `restore` has returned.

    def __enter__(self) -> "Claim": ...

    def __exit__(self, *error: Any) -> None: ...

    def begin(self) -> bool:
        """Restore the entry, or wait for the process that is making it. Return `hit`.

        After False the work is the caller's: its miss is counted, and the gate has let it through.
        Call it directly where the work outlasts the call. The enclosing scope then ends the lease.
        """

    def load(self) -> bool:
        """Only look, where no work would follow yet. Return `hit`, and count no miss."""

    def store(
        self,
        snapshot: Callable[[], Files | Snapshot],
        seconds: float | None = None,
        *,
        variant: str = "",
    ) -> None:
        """Save the result. Unless `seconds` are given, the work took the time since `begin`.

        For a kind that has variants, `variant` is a text that sets this one apart from the others.
        """

    def touch(self) -> bool:
        """Record that the compiler has its own copy, and upload ours if the store lacks it.

        After False that copy may have been revoked, and the caller goes on as if there were none.
        """

    @property
    def revocation(self) -> str:
        """A text that changes whenever the entry is revoked. It is empty if it never was."""


class Gate(Protocol):
    """Fails a job that compiles, builds or times anything while `CACHEKIT_REQUIRE_WARM` is set."""

    def begin_work(self, name: str, *kinds: str, otherwise: Miss | None = None) -> None:
        """Announce work that has no claim. It may raise `NotWarm`, and it counts as progress.

        Its reason is the latest miss of one of the `kinds`, and `otherwise` if there was none.
        """

    def enforced(self) -> AbstractContextManager[None]:
        """Wrap a call that would swallow a `NotWarm`. It is raised again at the end."""


class Lookup(Protocol):
    """One search for an artifact. It counts as a hit if it still holds an entry when it ends."""

    key: Key | None
    entry: Entry | None
    reason: Miss | None
    detail: str
    # If a layer sets this, a miss is recorded for `explain` with what went into the key.
    key_inputs: Callable[[], Mapping[str, str]] | None

    @property
    def is_nested(self) -> bool:
        """Whether it runs inside another lookup, as a kernel's does while its graph loads."""

    def find(self, key: Key, *, mutable: bool = False) -> Entry | None:
        """Return the entry under `key`. A `mutable` entry is always read from the remote store."""

    def find_variant(
        self,
        key: Key,
        accept: Callable[[Entry], bool],
        *,
        fallback: Key | None = None,
        may_fit: Callable[[str], bool] | None = None,
    ) -> Entry | None:
        """Return the most recently used variant of `key`, or of `fallback`, that `accept` takes.

        `may_fit` spares the download of large variants. It is given the text that a variant was
        saved `for_guards` of, before any seal is checked, so `accept` must check it again.
        """

    def find_or_lease(self, key: Key, search: Callable[[], object]) -> None:
        """Call `search` until it finds an entry, or until the work is this process's to do."""

    def defer_miss(self) -> Callable[[], None]:
        """Count a plain miss only if the returned function is called, once its work is known."""

    def miss(self, reason: Miss, detail: str = "") -> None:
        """Drop the entry, and count a miss for this reason."""

    def reject(self, reason: Miss, detail: str | Exception) -> None:
        """Like `miss`, for an entry that is faulty. It warns, or in strict mode raises."""


class Leases(Protocol):
    """Lets one process of a fleet do a piece of work while the others wait for its result."""

    def scope(self, *, blocking: bool = True) -> AbstractContextManager[None]:
        """Wrap a call that compiles or tunes. Leases are taken only inside one, and end with it.

        In a scope that is not `blocking`, a wait for a build raises `LeaseBusy`.
        """

    def try_acquire(self, key: Key, *, stage: Stage) -> None:
        """Take the lease if it is free, and never wait. Use it before a lookup that should miss."""

    def wait_or_acquire(
        self,
        key: Key,
        look_again: Callable[[], object],
        *,
        stage: Stage,
        holders: int,
        costly: bool = True,
    ) -> None:
        """After a miss, return once `look_again` succeeds or this process should do the work.

        It waits for at most `holders` other processes in turn. Without that limit, a graph that
        cannot be stored would be compiled by a whole fleet, one machine after the other.

        A holder may have finished just after our miss. Ruling that out takes a round trip, which is
        spent only on `costly` work.
        """

    def holds_any(self) -> bool:
        """Whether any thread of this process holds a lease."""

    def heartbeat(self) -> None:
        """Report progress that cannot be seen from outside. Leases end after 6 s without any."""

    def release_all(self) -> None:
        """End every lease now, because the work needs the processes that wait for it."""


@runtime_checkable
class Cache(Protocol):
    """What each layer is given. Outside strict mode, no fault of the cache gets past its methods.

    The callables that they take run on the calling thread. One that raises costs one entry.
    """

    @property
    def settings(self) -> Settings:
        """The settings with which the cache was turned on."""

    @property
    def signer(self) -> str:
        """A public id of the secret, or an empty string if entries are not signed."""

    @property
    def leases(self) -> Leases:
        """The leases of this process."""

    @property
    def gate(self) -> Gate:
        """The gate of this process."""

    def claim(
        self,
        kind: Kind,
        name: str,
        identify: Callable[[], Iterable[str | bytes]],
        restore: Callable[[Files], object] = dict,
        *,
        subject: object = None,
        facts: Mapping[str, str] | None = None,
    ) -> Claim:
        """Look up an artifact, or else have it built once for the fleet. Use it with `with`.

        Its key covers the parts from `identify`, the facts of its kind, and any further `facts`.
        If `restore` raises, that is a miss, and unless the error is `Refused` a fault as well.
        """

    def state(self, kind: type[T]) -> T:
        """Return this cache's one instance of `kind`. It is dropped when the cache is turned off.

        The instance is made without arguments on first use. Layers that share state ask for the
        same class.
        """

    def facts(self, kind: str, subject: object = None) -> dict[str, str]:
        """Return what the plugins say that such an artifact depends on. It raises if one does."""

    def key(
        self,
        kind: str,
        name: str,
        identify: Callable[[], Iterable[str | bytes]],
        subject: object = None,
    ) -> Key | None:
        """Return a key over the parts from `identify` and the facts, or None for no caching."""

    def make_key(
        self, kind: str, name: str, parts: Iterable[str | bytes], facts: Mapping[str, str]
    ) -> Key:
        """Return a key over `parts` alone, which must already cover `facts`."""

    def load(self, key: Key, restore: Callable[[Files], T], *, mutable: bool = False) -> T | None:
        """Return what `restore` makes of the verified files under `key`, or None for a miss."""

    def lookup(self, kind: str, *, counted: bool = True) -> AbstractContextManager[Lookup]:
        """Open a search with more control than `load` gives. Only a `counted` one is reported."""

    def save(self, key: Key, snapshot: Callable[[], Files | Snapshot], seconds: float) -> None:
        """Store what this machine took `seconds` to build. The upload runs in the background."""

    def touch(self, key: Key) -> bool:
        """As `Claim.touch`, for a key."""

    def withdraw(self, key: Key) -> None:
        """Delete a wrong entry from the local copies and, unless read-only, revoke it."""

    def serialize(self, obj: object) -> Snapshot:
        """Pickle `obj` with its handles stripped by the plugins. It may raise `Refused`."""

    def deserialize(self, files: Files) -> Any:
        """Rebuild the object in files from `serialize`, with new handles."""

    def emit(self, event: Event, *, explain: bool = False) -> None:
        """Count an event, log it, pass it to the plugins, and perhaps record it for `explain`."""

    def report_fault(self, topic: str, kind: str, text: str, reason: str = "error") -> None:
        """Count a fault and warn once for each `topic`. In strict mode it raises instead."""

    def suppress_errors(self, kind: str, task: str) -> AbstractContextManager[None]:
        """Wrap optional work. An exception becomes the fault "could not `task`"."""
