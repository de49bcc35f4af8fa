"""Throw mutated input at the entry decoder, and at the URL and settings parsers.

Each may accept it or raise its own error. Anything else, or a password in a message, is a finding.
"""

import argparse
import contextlib
import io
import random
import sys
import traceback
from collections.abc import Callable

import msgpack

from cachekit import EntryError, SettingsError
from cachekit.config import settings
from cachekit.format import entry
from cachekit.format.header import make_header
from cachekit.util import messages
from cachekit_plugins.stores.directory import directory_url
from cachekit_plugins.stores.redis import redis_url

KEY, LIMIT, PASSWORD = "cachekit:1:default:test:a", 10**6, "hunter2"
FILES = {"kernel.so": bytes(range(200)), "notes.txt": b"text " * 40}
_SPECIAL_BYTES = b"\x00\xff\x80\x81\x90\xc0\xc1\xc4\xc6\xc7\xd6\xdb\xdd\xdf"
_PIECES = [
    *"@/:#?&=%[]~.,-+ \t\n\0\"'\\09aZé²\udcff",
    "://",
    "%00",
    "::1",
    "ssl=1",
    "9" * 30,
    "1e9",
]
# The password is put in after mutation, so that the text before it stays what marks it as one.
_URLS = (
    ("redis://user:", "@cache.internal:6379/2?client_name=job&socket_timeout=3"),
    ("rediss://:", "@[::1]:7000?ssl_ca_certs=~/ca.pem&ssl_cert_reqs=none"),
    ("unix://:", "@/run/redis.sock?db=1"),
    (":", "@cache:6379"),
)
_VALUES = ("7d", "1h 30m", "never", "256MB", "read_only", "Yes", "a=b,c=d", "file:///a?umask=027")


def mutate_bytes(data: bytes, rng: random.Random) -> bytes:
    mutated = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 8))):
        at, length = rng.randrange(len(mutated) + 1), rng.choice((0, 1, 1, 4, 64))
        filler = (b"", rng.randbytes(length), bytes(rng.choices(_SPECIAL_BYTES, k=length)))
        mutated[at : at + rng.choice((0, length))] = rng.choice(filler)
    return bytes(mutated)


def mutate_text(text: str, rng: random.Random) -> str:
    for _ in range(rng.randint(0, 4)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *_PIECES]) + text[at + rng.choice((0, 1, 3)) :]
    return text


def fuzz_entry(rng: random.Random) -> None:
    packed = msgpack.packb(FILES)
    header = {**make_header(KEY, "test", "example"), "created": 0.0, "unpacked_bytes": len(packed)}
    parts = [msgpack.packb(header), packed]
    part = rng.choice(("sealed", "header", "files", "payload"))
    # Mutating a part before it is sealed reaches the code behind the checksum.
    if part in ("header", "files"):
        parts[part == "files"] = mutate_bytes(parts[part == "files"], rng)
    payload = entry.payload.zstd.compress(parts[1])  # type: ignore[attr-defined]
    blob = entry.frame(
        parts[0], [mutate_bytes(payload, rng) if part == "payload" else payload], None
    )
    with contextlib.suppress(EntryError):
        files = entry.decode(
            mutate_bytes(blob, rng) if part == "sealed" else blob, KEY, None, LIMIT
        ).files
        if part == "sealed" and files != FILES:
            raise AssertionError("damage passed the seal")
        if any("/" in name or name == ".." for name in files):
            raise AssertionError("a file name is a path")


def fuzz_url(rng: random.Random) -> None:
    start, end = rng.choice(_URLS)
    url = f"{start}{mutate_text('pw', rng)}{PASSWORD}@{mutate_text(end[1:], rng)}"
    with contextlib.redirect_stderr(io.StringIO()) as shown:
        messages._said.clear()
        try:
            redis_url.parse(url) or directory_url.parse(url)
        except SettingsError as error:
            shown.write(str(error))
    if PASSWORD in shown.getvalue() + messages.redact_url(url):
        raise AssertionError(f"the password of {url!r} is shown")


def fuzz_settings(rng: random.Random) -> None:
    name = settings.variable(rng.choice(list(settings.PARSERS)))
    value = mutate_text(rng.choice(_VALUES), rng)
    with contextlib.redirect_stderr(io.StringIO()), contextlib.suppress(SettingsError):
        loaded = settings.load({rng.choice([name, name, mutate_text(name, rng)]): value})
        redis_url.parse(loaded.url) or directory_url.parse(loaded.url)


TARGETS: dict[str, Callable[[random.Random], None]] = {
    "entry": fuzz_entry,
    "url": fuzz_url,
    "settings": fuzz_settings,
}


def run(target: str, seeds: range) -> list[int]:
    """The seeds with a finding. The first one's traceback is printed."""
    findings = []
    for seed in seeds:
        try:
            TARGETS[target](random.Random(seed))
        except Exception:  # noqa: BLE001 - any other exception is what we are looking for
            findings.append(seed)
            if len(findings) == 1:
                traceback.print_exc()
    return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=200_000, help="for each target")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    failed = False
    for target in TARGETS:
        findings = run(target, range(options.first_seed, options.first_seed + options.cases))
        print(f"{target}: {options.cases} cases, {len(findings)} findings {findings[:10] or ''}")
        failed |= bool(findings)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
