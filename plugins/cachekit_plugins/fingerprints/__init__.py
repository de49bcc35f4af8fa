"""The built-in key facts."""

from collections.abc import Mapping
from typing import Any

from cachekit import hookimpl


@hookimpl
def cachekit_fingerprint(kind: str, subject: Any) -> Mapping[str, str]:
    # The import is here because the command line loads every plugin, and makes no key.
    from cachekit_plugins.fingerprints.by_kind import facts_for

    return facts_for(kind, subject)
