"""The names under which entries and hints are stored."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

FORMAT = 1
MAX_NAMESPACE_LENGTH = 128  # A key must fit a file name.
# Every key and set member matches this, so none is special in a path or a Redis pattern.
STORABLE = re.compile(r"[A-Za-z0-9][A-Za-z0-9%._:-]{0,239}")
_VARIANT = re.compile(r"[0-9a-f]{16}")
_KIND = re.compile(r"(?!hint\b)[a-z0-9_]{1,24}")
_ENTRY_KEY = re.compile(
    rf"cachekit:{FORMAT}:([\w%.-]{{1,{MAX_NAMESPACE_LENGTH}}}):({_KIND.pattern})"
    rf":([0-9a-f]{{40}})(?:\.({_VARIANT.pattern}))?",
    re.ASCII,
)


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


def prefix(namespace: str) -> str:
    return f"cachekit:{FORMAT}:{escape(namespace)}"


@dataclass(frozen=True)
class Key:
    """The name of an entry. Get one from `Cache.key` or `Cache.make_key`."""

    namespace: str
    kind: str
    digest: str
    variant: str = ""
    # These go into the entry's header for people to read, and play no part in finding it.
    name: str = field(default="", compare=False)
    facts: Mapping[str, str] = field(default_factory=dict, compare=False)
    # Entries that are worth comparing share a family.
    family: str = field(default="", compare=False)
    guards: str = field(default="", compare=False)  # This is the text given to `for_guards`.

    def __post_init__(self) -> None:
        if not _KIND.fullmatch(self.kind):
            raise ValueError(f"the kind {self.kind!r} is not 1 to 24 of a-z, 0-9 and _")

    def __str__(self) -> str:
        return f"{prefix(self.namespace)}:{self.kind}:{self.tail}"

    @staticmethod
    def parse(text: str, family: str = "") -> "Key | None":
        """Return None if `text` is not the key of an entry in this format."""
        match = _ENTRY_KEY.fullmatch(text)
        if match is None:
            return None
        namespace = unquote(match[1], errors="surrogateescape")
        family = family if is_variant_suffix(family) else ""
        return Key(namespace, match[2], match[3], match[4] or "", family=family)

    @property
    def tail(self) -> str:
        return f"{self.digest}.{self.variant}" if self.variant else self.digest

    @property
    def index(self) -> str:
        """The name of the set that lists this key's variants."""
        return self.with_suffix("").hint("variants")

    @property
    def manifest(self) -> str:
        """The name of the set that lists the entries used along with any variant of this key."""
        return self.with_suffix("").hint("needs")

    def hint(self, purpose: str) -> str:
        """The name of an unsigned record about this entry."""
        return f"{prefix(self.namespace)}:hint:{purpose}:{self.kind}:{self.tail}"

    def sibling(self, tail: str) -> "Key | None":
        return Key.parse(f"{prefix(self.namespace)}:{self.kind}:{tail}")

    def with_suffix(self, suffix: str) -> "Key":
        return replace(self, variant=suffix)

    def for_guards(self, guards: str) -> "Key":
        """Return the key of the variant that this text describes."""
        return replace(self, variant=digest(guards)[:16], guards=guards)
