"""The objects of a bucket, and the ways in which real services limit what is done with them."""

import random
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

PAGE = 1000


class Refusal(Exception):
    """An error, by its HTTP status and the name that S3 gives it."""

    def __init__(self, status: int, code: str, message: str = "") -> None:
        self.status, self.code, self.message = status, code, message or code


class Stored(NamedTuple):
    """One version of an object."""

    data: bytes
    generation: int
    modified: float


@dataclass
class Quirks:
    """Each is documented for the services named beside it."""

    one_write_a_second: bool = False  # GCS and R2 allow no more for an object.
    throttled_share: float = 0.0  # Every service answers 503 under a sudden load.
    lists_only_folders: bool = False  # S3 Express.
    no_conditions: bool = False  # Backblaze B2 and OVHcloud answer 501.
    unquoted_etags: bool = False  # Ceph and DigitalOcean Spaces.
    needs_md5: bool = False  # S3 with Object Lock.
    refused_part: str = ""  # Each request for a name with this in it gets a 503.


@dataclass
class Bucket:
    """Any thread may use it."""

    quirks: Quirks = field(default_factory=Quirks)
    objects: dict[str, Stored] = field(default_factory=dict)
    requests: Counter[str] = field(default_factory=Counter)
    _changed: dict[str, float] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _random: random.Random = field(default_factory=lambda: random.Random(0))

    def get(self, name: str) -> Stored:
        self._admit("GET", name)
        if (found := self.objects.get(name)) is None:
            raise Refusal(404, "NoSuchKey")
        return found

    def put(self, name: str, data: bytes, generation: int | None) -> Stored:
        """A `generation` of 0 asks that there be no such object."""
        self._admit("PUT", name)
        with self._lock:
            self._change(name, generation)
            self.objects[name] = Stored(data, time.time_ns(), time.time())
            return self.objects[name]

    def delete(self, name: str, generation: int | None) -> bool:
        self._admit("DELETE", name)
        with self._lock:
            if exists := name in self.objects:
                self._change(name, generation)
                del self.objects[name]
        return exists

    def page(self, prefix: str, after: str) -> tuple[dict[str, Stored], str]:
        """Return the next objects, and the last one's name if there are more."""
        self._admit("LIST", prefix)
        if self.quirks.lists_only_folders and prefix[-1:] not in ("", "/"):
            raise Refusal(400, "InvalidRequest")
        with self._lock:
            names = sorted(it for it in self.objects if it.startswith(prefix) and it > after)
            found = {name: self.objects[name] for name in names[:PAGE]}
        return found, names[PAGE - 1] if names[PAGE:] else ""

    def _admit(self, method: str, name: str) -> None:
        with self._lock:
            self.requests[method] += 1
            is_refused = self.quirks.refused_part and self.quirks.refused_part in name
            if is_refused or self._random.random() < self.quirks.throttled_share:
                self.requests["refused"] += 1
                raise Refusal(503, "SlowDown")

    def _change(self, name: str, generation: int | None) -> None:
        if generation is not None and self.quirks.no_conditions:
            raise Refusal(501, "NotImplemented")
        current = self.objects[name].generation if name in self.objects else 0
        if generation not in (None, current):
            raise Refusal(412, "PreconditionFailed")
        if self.quirks.one_write_a_second and time.time() - self._changed.get(name, 0) < 1:
            self.requests["refused"] += 1
            raise Refusal(429, "TooManyRequests")
        self._changed[name] = time.time()
