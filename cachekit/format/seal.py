"""The checksum and the signature that cover an entry."""

import hashlib
import hmac

from cachekit.errors import EntryError
from cachekit.util.reasons import Miss


def signer_id(secret: bytes | None) -> str:
    """A public name for a secret. It is part of each key, so signers never displace each other."""
    return _mac(secret, b"cachekit signer").hex()[:16] if secret else ""


def make(header: bytes, payload: bytes | memoryview, secret: bytes | None) -> dict[str, bytes]:
    hasher = hashlib.sha256(len(header).to_bytes(8, "big"))
    hasher.update(header)
    hasher.update(payload)
    seal = {"sha256": hasher.digest()}
    if secret:
        seal["hmac"] = _mac(secret, b"cachekit entry" + seal["sha256"])
    return seal


def check(seal: object, header: bytes, payload: bytes | memoryview, secret: bytes | None) -> None:
    if not isinstance(seal, dict) or not seal.keys() <= {"sha256", "hmac"}:
        raise EntryError("its seal is malformed")
    expected = make(header, payload, secret)
    if seal.get("sha256") != expected["sha256"]:
        raise EntryError("its checksum does not match")
    if secret:
        signature = seal.get("hmac")
        if not isinstance(signature, bytes):
            raise EntryError("it is not signed", Miss.BAD_SIGNATURE)
        if not hmac.compare_digest(signature, expected["hmac"]):
            raise EntryError("it is not signed with this secret", Miss.BAD_SIGNATURE)


def _mac(secret: bytes, message: bytes) -> bytes:
    return hmac.digest(secret, message, "sha256")
