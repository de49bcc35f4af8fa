"""Records which entries a program or a graph goes on to use, for the next start to fetch at once.

Each list is a set among the hints. A wrong one costs time, and cannot cause a hit.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING

from cachekit import hints
from cachekit.key import Key
from cachekit.store import Store
from cachekit.writer import Note

if TYPE_CHECKING:
    from cachekit.cache import Cache

_REMEMBERED_GRAPHS = 2000


class NeedList:
    def __init__(self, name: str, *, exact: bool = False) -> None:
        self.name = name
        # A program changes under its name, so its list must lose what is no longer used.
        self.exact = exact
        self.used: dict[str, None] = {}
        self.stored: set[str] | None = None  # None until it has been read; only then is it written.

    def missing(self) -> list[str]:
        stored = self.stored
        return [] if stored is None else [one for one in list(self.used) if one not in stored]


class Needs:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self.programs: dict[str, NeedList] = {}  # By the way in which this one is named.
        self._graphs: dict[str, NeedList] = {}
        self._latest: list[NeedList] = []  # The graph that was looked up last, and its owners.
        self._lock = threading.Lock()
        self._unsent: set[NeedList] = set()

    def begin_program(self, naming: str, identity: str) -> NeedList:
        name = hints.name(self._cache.settings.namespace, "needs", "program", identity)
        return self.programs.setdefault(naming, NeedList(name, exact=True))

    def begin_graph(self, key: Key) -> None:
        """What is used from now until the next graph counts as this one's."""
        self._latest = [self._of(key)]

    def was_read(self, needs: NeedList | Key, members: Iterable[str]) -> None:
        needs = self._of(needs) if isinstance(needs, Key) else needs
        needs.stored = set(members)
        if needs.stored:
            self._send(needs)

    def add(self, key: Key) -> None:
        for needs in (*self.programs.values(), *self._latest):
            self._extend(needs, [hints.need_member(key)])

    def add_owner(self, owner: Key, parts: Iterable[Key]) -> None:
        """`owner` has been stored, and loading it will load the graphs `parts`."""
        needs, of_parts = self._of(owner), [self._of(part) for part in parts]
        needs.stored = needs.stored or set()
        members = [member for part in of_parts for member in list(part.used)]
        self._extend(needs, [hints.need_member(owner), *members])
        if needs not in self._latest and any(part in self._latest for part in of_parts):
            self._latest.append(needs)  # Tuning results come with the first run.

    def _of(self, key: Key) -> NeedList:
        with self._lock:
            if key.needs not in self._graphs and len(self._graphs) >= _REMEMBERED_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            return self._graphs.setdefault(key.needs, NeedList(key.needs))

    def _extend(self, needs: NeedList, members: list[str]) -> None:
        needs.used.update(dict.fromkeys(members[: max(0, hints.MAX_NEEDS - len(needs.used))]))
        if needs.stored is not None and not needs.stored.issuperset(members):
            self._send(needs)

    def _send(self, needs: NeedList) -> None:
        """Calls merge while one is waiting its turn."""
        if self._cache.settings.read_only:
            return
        with self._lock:
            is_queued = bool(self._unsent)
            self._unsent.add(needs)
        if is_queued:
            return
        taken: list[set[NeedList]] = []

        def take() -> None:
            with self._lock:
                if not taken:
                    taken.append(self._unsent)
                    self._unsent = set()

        def write(store: Store) -> None:
            take()
            self._write(store, taken[0])

        self._cache.submit(Note(write, finally_=take))

    def _write(self, store: Store, lists: set[NeedList]) -> None:
        additions, outdated = {}, []
        for needs in lists:
            if needs.stored is not None and (missing := needs.missing()):
                # What is dropped too early comes back when it is used.
                if needs.exact and not needs.stored.issubset(used := list(needs.used)):
                    outdated.append(needs.name)
                    needs.stored, missing = set(), used
                additions[needs.name] = missing
                needs.stored.update(missing)
        ttl = self._cache.settings.ttl
        if outdated:
            store.delete(outdated)  # A job's Redis user need not have the right to remove members.
        if additions:
            store.add_members(additions, hints.MAX_NEEDS, ttl)
        if unchanged := [needs.name for needs in lists if needs.name not in additions]:
            store.touch(unchanged, ttl)
