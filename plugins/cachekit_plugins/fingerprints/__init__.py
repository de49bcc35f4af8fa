"""The built-in key facts, and torch's switches that turn caches off."""

from collections.abc import Mapping
from typing import Any

from cachekit import Kind, Stage, hookimpl
from cachekit_plugins.common import switches


@hookimpl
def cachekit_facts(topic: str, subject: Any) -> Mapping[str, str] | None:
    # The import is here because the command line loads every plugin, and makes no key.
    from cachekit_plugins.fingerprints.topics import facts_of

    return facts_of(topic, subject)


@hookimpl
def cachekit_fingerprint() -> Mapping[str, str]:
    return {"cache_key_tag": tag} if (tag := switches.current().tag) else {}


@hookimpl
def cachekit_switched_off(kind: Kind) -> bool:
    is_tuning = kind.stage in (Stage.CHOOSING, Stage.TUNING)
    return switches.tuning_switched_off() if is_tuning else switches.caches_disabled()
