"""The names under which entries and hints are stored."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

FORMAT = 1
MAX_NAMESPACE_LENGTH = 128  # A key must fit a file name.
# Every key and set member matches this, so none is special in a path or a Redis pattern.
STORABLE = re.compile(r"[A-Za-z0-9][A-Za-z0-9%._:-]{0,239}")
_VARIANT = re.compile(r"[0-9a-f]{16}")


def escape(text: str) -> str:
    raw = text.encode("utf-8", "surrogateescape")
    return re.sub(rb"[^A-Za-z0-9._-]", lambda match: b"%%%02X" % match[0][0], raw).decode()


def digest(*parts: str | bytes) -> str:
    """160 bits of SHA-256. Each part carries its length, so that no two lists read alike."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogatepass") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "big"))
        hasher.update(data)
    return hasher.hexdigest()[:40]


def digest_facts(facts: Mapping[str, str]) -> str:
    return digest(*(part for fact in sorted(facts.items()) for part in fact))


def is_variant_suffix(suffix: str) -> bool:
    return _VARIANT.fullmatch(suffix) is not None


@dataclass(frozen=True)
class Key:
    namespace: str
    kind: str
    digest: str
    variant: str = ""
    # For people: they go into the entry's header, and play no part in finding it.
    name: str = field(default="", compare=False)
    facts: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        suffix = f".{self.variant}" if self.variant else ""
        return f"{self._prefix}:{self.kind}:{self.digest}{suffix}"

    def hint(self, purpose: str) -> str:
        """The name of an unsigned record about this entry."""
        return f"{self._prefix}:hint:{purpose}:{str(self).rpartition(':')[2]}"

    @property
    def index(self) -> str:
        """The name of the set that lists this key's variants."""
        return self.with_suffix("").hint("variants")

    def with_suffix(self, suffix: str) -> "Key":
        return replace(self, variant=suffix)

    def for_guards(self, guards: str) -> "Key":
        return self.with_suffix(digest(guards)[:16])

    @property
    def _prefix(self) -> str:
        return f"cachekit:{FORMAT}:{escape(self.namespace)}"
