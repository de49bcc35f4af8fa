"""Every hook, with its contract. A plugin names only the arguments that it uses.

Plugins are found through the entry point group `cachekit`. Third-party plugins are asked before
the built-in ones.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from cachekit.api.events import Event
    from cachekit.api.kind import Kind
    from cachekit.api.layer import Layer
    from cachekit.api.store import Store
    from cachekit.config.settings import Settings
    from cachekit.handles import Token

hookspec = pluggy.HookspecMarker("cachekit")
hookimpl = pluggy.HookimplMarker("cachekit")


@hookspec(firstresult=True)
def cachekit_open_store(url: str, settings: Settings) -> Store | None:
    """Return a store for `url`, or None if its scheme is not yours.

    Runs before the first use of the store, and again after a fault or a fork. Do not connect yet.
    Raise `SettingsError` for a URL that is yours but malformed.
    """


@hookspec
def cachekit_layers() -> Iterable[Layer] | None:
    """Return the layers that you add. Runs once, when the cache is turned on."""


@hookspec
def cachekit_fingerprint(kind: str, subject: Any) -> Mapping[str, str] | None:
    """Return named facts that an artifact of this `kind` depends on; they become part of its key.

    Runs on the compiling thread for every key. Facts are stored in the header, so hash a secret.
    If this raises, the artifact is neither loaded nor stored. It also runs once at start-up with
    the kind `host`; raising then turns the cache off.
    """


@hookspec(firstresult=True)
def cachekit_facts(topic: str, subject: Any) -> Mapping[str, str] | None:
    """Return the facts of a topic that kinds name in `depends_on`, or None if it is not yours."""


@hookspec
def cachekit_switched_off(kind: Kind) -> bool | None:
    """Return True if the user has turned off the caches that would hold this kind."""


@hookspec(firstresult=True)
def cachekit_strip(obj: object) -> Token | None:
    """Return a `Token` to store in place of `obj`, or None to leave it to others and to pickle.

    Runs once for each object at any depth, except numbers, strings, bytes and the built-in
    containers. Never change `obj`. Raise `Refused` if it must not travel: the entry is then not
    stored.
    """


@hookspec(firstresult=True)
def cachekit_rehydrate(token: Token) -> object | None:
    """Return a new object for a token whose `rule` is yours, or None.

    Runs only after the entry's seal has been checked. If this raises, the lookup is a miss.
    """


@hookspec
def cachekit_repair(kernel: Any) -> None:
    """Make a kernel whole again, in place, after torch has unpickled it from a graph entry.

    torch's own pickle has no tokens: it leaves None for a lock, and keeps the writer's paths.
    Every plugin is called, the built-in rules first, before the kernel is loaded onto a device.
    If this raises, the kernel is set aside and comes from the layers below.
    """


@hookspec(firstresult=True)
def cachekit_should_store(header: Mapping[str, Any]) -> bool | None:
    """Return False to keep this entry out of every store. Raising does the same."""


@hookspec
def cachekit_event(event: Event) -> None:
    """Observe a hit, miss, upload, skipped upload or fault.

    Runs on the thread where it happened, so be quick. An exception costs one warning.
    """
