"""The store that an operator works on, and the way through its keys."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from cachekit import plugin_manager
from cachekit.api.store import Store
from cachekit.config import settings
from cachekit.config.settings import Settings
from cachekit.errors import CachekitError, SettingsError, StoreError
from cachekit.format.key import FORMAT, STORABLE, Key, prefix
from cachekit.storage.remote import sign_in
from cachekit.util.deadline import call_within
from cachekit.util.messages import redact_url

T = TypeVar("T")
Progress = Callable[[int], None]  # It is called with the number of keys that were just processed.

BATCH = 500
_LEAST_TIMEOUT_SECONDS = 5.0
_PATIENCE = 10  # A person may have to confirm a sign-in.


class NotFound(CachekitError):
    """What was asked for is not in the store, or more than one thing fits."""


def no_progress(_: int) -> None:
    """The progress callback for callers that show none."""


@dataclass(frozen=True)
class Target:
    """A store and a namespace in it, as a command has opened them."""

    settings: Settings
    store: Store
    all_namespaces: bool = False

    @staticmethod
    def open(
        url: str | None = None, namespace: str | None = None, all_namespaces: bool = False
    ) -> "Target":
        chosen = settings.load(os.environ, {"url": url, "namespace": namespace})
        return Target(
            chosen, plugin_manager.installed().open_store(chosen.url, chosen), all_namespaces
        )

    @property
    def location(self) -> str:
        return redact_url(self.settings.url)

    def check_reachable(self) -> "Target":
        """Probe the store under a deadline, which the long operations that follow cannot have."""
        seconds = max(self.settings.timeout, _LEAST_TIMEOUT_SECONDS)
        if self.store.sign_in_seconds:
            sign_in(self.store, self.store.sign_in_seconds * _PATIENCE)
        try:
            call_within(seconds, lambda progress: self.store.get(["cachekit:probe"], 1, progress))
        except TimeoutError:
            cause = f"it did not answer within {seconds:g} s"
            raise StoreError(cause, "Check the URL, the network and the server") from None
        return self

    def require_writable(self) -> None:
        if self.settings.read_only:
            raise SettingsError("CACHEKIT_MODE is read-only, and this would change the store")

    def names(self) -> Iterator[str]:
        """Each key of the namespace once: entries and hints."""
        start = f"cachekit:{FORMAT}" if self.all_namespaces else prefix(self.settings.namespace)
        return unique(name for name in self.store.scan(f"{start}:") if STORABLE.fullmatch(name))

    def keys(self) -> Iterator[Key]:
        return filter(None, map(Key.parse, self.names()))

    def resolve(self, typed: Iterable[str]) -> list[Key]:
        """The one entry that each text stands for: the start of its key, or of its digest."""
        wanted = [text.strip() for text in typed]
        whole = [Key.parse(text) for text in wanted]
        if all(whole) and all(self.store.peek(wanted, 1)):
            return [key for key in whole if key]
        matches: dict[str, list[Key]] = {text: [] for text in wanted}
        for key in self.keys():
            for text, found in matches.items():
                if _stands_for(text, key) and len(found) < 3:
                    found.append(key)
        for text, found in matches.items():
            if not found:
                raise NotFound(f"no entry in {self.location} has a key like {text!r}")
            if len(found) > 1:
                examples = ", ".join(short(key, 12) for key in found)
                raise NotFound(f"{text!r} fits more than one entry, such as {examples}")
        return [matches[text][0] for text in wanted]


def short(key: Key, length: int = 6) -> str:
    """A form that `resolve` understands."""
    return key.digest[:length] + (f".{key.variant[: length // 2]}" if key.variant else "")


def _stands_for(text: str, key: Key) -> bool:
    digest, _, variant = text.lower().removeprefix(f"{key.kind}:").partition(".")
    by_digest = bool(digest) and key.digest.startswith(digest) and key.variant.startswith(variant)
    return by_digest or (":" in text and str(key).startswith(text))


def unique(names: Iterable[str]) -> Iterator[str]:
    seen = set()
    for name in names:
        if name not in seen:
            seen.add(name)
            yield name


def batches(items: Iterable[T], size: int = BATCH) -> Iterator[list[T]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield batch
