"""Drops what has outlived its own lifetime, and the least recently used beyond the size cap.

No write may take longer in a larger store. So a pass over the store is spread over many writes,
by any processes, in steps of a few files each. A pass that finds the store over its cap sets
a cutoff time, and the next one evicts what was last used before that.

All of this is for one namespace. Another may belong to a team with another cap.
"""

import bisect
import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import time
from collections.abc import Iterator

from cachekit import Settings, digest
from cachekit.provisional import DEFAULT_TTL, STORABLE, hint_purpose
from cachekit_plugins.stores import hint_documents
from cachekit_plugins.stores.directory import directory_sidecars as sidecars
from cachekit_plugins.stores.directory.directory_files import (
    NO_SUCH_FILE,
    TEMPORARY_PREFIX,
    Folder,
    remove,
)
from cachekit_plugins.stores.directory.directory_sidecars import Sidecars

_STAMP = ".cachekit-size"  # It holds the size after the last pass plus what was written since.
_PASS = ".cachekit-trim"  # It exists while a pass is under way.
_CAP = ".cachekit-cap"  # It holds the cap that a job has named last.
_OUR_PREFIXES = ("cachekit+", TEMPORARY_PREFIX, sidecars.PREFIX)
FILES_PER_STEP = 128
_WRITES_PER_STEP = 4
_SECONDS_PER_STEP = 0.25  # On a slow mount, a step examines fewer files.
_PASS_EVERY_SECONDS = 86400
_ABANDONED_AFTER_SECONDS = 3600
_TRIM_TO = 0.8  # A trim goes down to this share of the cap, so that the next is many writes away.
_AGE_STEP = 1.1  # Sizes are summed by age, in classes that each span this factor.


def namespace_of(key: str) -> str:
    return "".join(key.split(":")[2:3])


def shards(root: str) -> list[str]:
    """Return only what a store made, since the user's folder may hold other things."""
    with contextlib.suppress(*NO_SUCH_FILE):
        return sorted(name for name in os.listdir(root) if re.fullmatch(r"[0-9a-f]{2}", name))
    return []


def names_in(root: str, shard: str) -> list[str]:
    with contextlib.suppress(*NO_SUCH_FILE):
        names = os.listdir(os.path.join(root, shard))
        return sorted(name for name in names if name.startswith(_OUR_PREFIXES))
    return []


@dataclasses.dataclass
class _Pass:
    """How far a pass has got, and what it has found."""

    started: float
    shard: str = ""
    name: str = ""
    sizes_by_age: dict[str, int] = dataclasses.field(default_factory=dict)
    cutoff: float = 0.0
    excess: float = 0.0  # So many bytes are still to be evicted.
    cap: int = 0  # The excess is over this cap.

    def count(self, used: float, size: int) -> None:
        age = str(int(math.log(1 + max(self.started - used, 0), _AGE_STEP)))
        self.sizes_by_age[age] = self.sizes_by_age.get(age, 0) + size

    def cutoff_for(self, excess: float) -> float:
        """Return the time before which about `excess` bytes were last used."""
        for age in sorted(map(int, self.sizes_by_age), reverse=True):
            excess -= self.sizes_by_age[str(age)]
            if excess <= 0:
                return self.started - (_AGE_STEP**age - 1)
        return self.started


class Trimmer:
    """Writers that race may repeat a step or lose an addition to the size. A pass corrects that."""

    def __init__(self, folder: Folder, namespace: str, max_size: int, ttl: int | None) -> None:
        self._folder, self._sidecars = folder, Sidecars(folder)
        self._namespace, self._given_size, self._max_size = namespace, max_size, max_size
        self._unrecorded_lifetime = max(DEFAULT_TTL, ttl or math.inf)
        suffix = "" if namespace == Settings.namespace else f"-{digest(namespace)}"
        self._stamp, self._pass, self._cap = (
            os.path.join(folder.root, name + suffix) for name in (_STAMP, _PASS, _CAP)
        )
        self._writes = itertools.count()
        self._listing: tuple[tuple[float, str], list[str]] = ((0, ""), [])

    def has_room_for(self, size: int) -> bool:
        """A value of over half the cap would push out most of the others."""
        return 2 * size <= self._given_size or 2 * size <= self._settle_cap()

    def after_write(self, size: int, ttl: int | None) -> None:
        try:
            total, passed = map(int, (self._folder.read(self._stamp, 100) or [b""])[0].split())
        except ValueError:
            total, passed = 0, 0
        total, now = total + size, time.time()
        current, self._max_size = self._load_pass(), self._settle_cap()
        is_due = now - passed >= min(_PASS_EVERY_SECONDS, ttl or math.inf)
        is_its_turn = next(self._writes) % _WRITES_PER_STEP == 0
        if is_its_turn if current else (is_due or total > self._max_size):
            unrecorded = max(self._unrecorded_lifetime, ttl or math.inf)
            if (measured := self._step(current or _Pass(now), unrecorded)) is not None:
                total, passed = measured, int(now)
        self._folder.replace(self._stamp, b"%d %d" % (total, passed))

    def after_delete(self) -> None:
        """Call off an eviction, since the store may now be under its cap."""
        if (current := self._load_pass()) and current.excess > 0:
            remove(self._pass)

    def _settle_cap(self) -> int:
        """A job that names a cap records it. One that has the default takes any that is higher."""
        recorded = (self._folder.read(self._cap, 30) or [b""])[0]
        if self._given_size == Settings.max_directory_size:
            return max(self._given_size, int(recorded) if recorded.isdigit() else 0)
        if recorded != (given := b"%d" % self._given_size):
            self._folder.replace(self._cap, given)
        return self._given_size

    def _is_ours(self, name: str) -> bool:
        is_temporary = name.startswith(TEMPORARY_PREFIX)
        return is_temporary or namespace_of(sidecars.key_of_file(name)) == self._namespace

    def _load_pass(self) -> _Pass | None:
        try:
            fields = json.loads((self._folder.read(self._pass, 1 << 16) or [b""])[0])
            sizes = {str(int(age)): int(size) for age, size in fields.pop("sizes_by_age").items()}
            texts = {name: str(fields.pop(name)) for name in ("shard", "name")}
            numbers = {name: float(fields[name]) for name in ("started", "cutoff", "excess")}
            return _Pass(sizes_by_age=sizes, cap=int(fields["cap"]), **texts, **numbers)  # type: ignore[arg-type]
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
            return None

    def _step(self, current: _Pass, unrecorded: float) -> int | None:
        """Examine the next files. Return the size of the store if that ends the pass."""
        sees_all, kept = not current.shard, []
        give_up = time.monotonic() + _SECONDS_PER_STEP
        for count, (shard, name) in enumerate(self._files_after(current)):
            if count >= FILES_PER_STEP or (count > 4 and time.monotonic() > give_up):
                self._save(current)
                return None
            current.shard, current.name = shard, name
            with contextlib.suppress(*NO_SUCH_FILE, PermissionError):  # It is gone, or another's.
                if item := name and self._examine(current, shard, name, unrecorded):
                    kept.append(item)
        total = sum(current.sizes_by_age.values())
        excess = total - self._max_size * _TRIM_TO if total > self._max_size else 0
        for _, size, key in sorted(kept) if sees_all else ():  # A small store is trimmed at once.
            if excess > 0:
                with contextlib.suppress(PermissionError):
                    self._evict(key)
                total, excess = total - size, excess - size
        if excess > 0:
            cutoff = current.cutoff_for(excess)
            self._save(_Pass(time.time(), cutoff=cutoff, excess=excess, cap=self._max_size))
        else:
            remove(self._pass)
        return total

    def _save(self, current: _Pass) -> None:
        self._folder.replace(self._pass, json.dumps(dataclasses.asdict(current)).encode())

    def _files_after(self, current: _Pass) -> Iterator[tuple[str, str]]:
        """Yield each shard with an empty name before its files, since listing it is work too."""
        at_shard, at_name = current.shard, current.name
        for shard in (shard for shard in shards(self._folder.root) if shard >= at_shard):
            if shard != at_shard:
                yield shard, ""
            place, names = self._listing
            if place != (current.started, shard):
                names = list(filter(self._is_ours, names_in(self._folder.root, shard)))
                self._listing = ((current.started, shard), names)
            start = bisect.bisect_right(names, at_name) if shard == at_shard else 0
            yield from ((shard, name) for name in names[start : start + FILES_PER_STEP + 1])

    def _examine(
        self, current: _Pass, shard: str, name: str, unrecorded: float
    ) -> tuple[float, int, str] | None:
        """Remove a file if its time has come. Else return its last use, its size and its key."""
        path = os.path.join(self._folder.root, shard, name)
        status, now, key = os.lstat(path), time.time(), sidecars.key_of_file(name)
        if name.startswith("."):
            if now - status.st_mtime <= _ABANDONED_AFTER_SECONDS:
                return None
            if name.startswith(TEMPORARY_PREFIX):
                remove(path)
            elif STORABLE.fullmatch(key):
                self._drop_if_orphaned(key, path)
            return None
        if not STORABLE.fullmatch(key) or hint_purpose(key) == "revoked":  # Marks must outlast all.
            return None
        sidecar = self._sidecars.read(key)
        # Where a file's time cannot be set, only its hint shows the last use.
        used = max([status.st_mtime, *sidecar.get(sidecars.use_hint(key), {}).values()])
        size = 0 if os.path.isdir(path) else status.st_size
        is_excess = current.excess > 0 and used <= current.cutoff and self._max_size <= current.cap
        if is_excess or now - used > sidecars.lifetime(sidecar, key, unrecorded):
            self._evict(key)
            current.excess -= size
            return None
        current.count(used, size)
        return used, size, key

    def _evict(self, key: str) -> None:
        def forget(sidecar: hint_documents.Document) -> None:
            sidecars.forget_life(sidecar, key)
            tail = key.rpartition(":")[2]
            for name in sidecars.sets_in(sidecar):
                if ":hint:variants:" in name:
                    hint_documents.remove(sidecar, name, [tail.partition(".")[2]])
                elif name.endswith(tail):
                    del sidecar[name]

        remove(self._folder.path_of(key))
        self._sidecars.update(key, forget)

    def _drop_if_orphaned(self, owner: str, path: str) -> None:
        def clear(sidecar: hint_documents.Document) -> None:
            keys = filter(STORABLE.fullmatch, sidecars.items_in(owner, sidecar))
            if any(os.path.lexists(self._folder.path_of(key)) for key in keys):
                return
            # A writer changes the sidecar before it publishes an entry, and may have done so now.
            is_old = time.time() - os.lstat(path).st_mtime > _ABANDONED_AFTER_SECONDS
            if is_old and not sidecars.is_damaged(sidecar):
                sidecar.clear()

        self._sidecars.update(owner, clear)
