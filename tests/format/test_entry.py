import random
import tracemalloc

import msgpack
import msgpack.fallback
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachekit import EntryError
from cachekit.format import entry
from cachekit.format.header import make_header
from cachekit.format.payload import zstd

KEY = "cachekit:1:default:test:abc"
SECRET = b"0123456789abcdef"
LIMIT = 10**6
FILES = {"a.bin": bytes(range(256)), "b.txt": b"text " * 50}


def encode(files=FILES, secret=None, limit=LIMIT):
    return entry.encode(make_header(KEY, "test", "example"), files, secret, limit)


def forge(packed, **header):
    """What an attacker with no secret can make: any content, under a valid checksum."""
    fields = {**make_header(KEY, "test", "example"), "unpacked_bytes": len(packed), **header}
    return entry.frame(msgpack.packb(fields), [zstd.compress(packed)], None)


def reason(blob, key=KEY, secret=None, limit=LIMIT):
    with pytest.raises(EntryError) as caught:
        entry.decode(blob, key, secret, limit)
    return caught.value.reason.value


@given(
    st.dictionaries(st.from_regex(r"[\w-][\w. -]{0,20}", fullmatch=True), st.binary(), max_size=5),
    st.sampled_from([None, SECRET]),
)
def test_round_trip(files, secret):
    assert entry.decode(encode(files, secret), KEY, secret, LIMIT).files == files


def test_it_is_one_msgpack_document_with_the_header_first():
    document = msgpack.unpackb(encode())
    assert list(document) == ["format", "header", "seal", "payload"]
    assert (document["format"], document["header"]["key"]) == (1, KEY)
    assert msgpack.unpackb(zstd.decompress(document["payload"])) == FILES


@pytest.mark.parametrize("secret", [None, SECRET])
def test_every_flipped_bit_and_every_cut_is_noticed(secret):
    blob = encode(secret=secret)
    for position in range(len(blob)):
        assert reason(blob[:position], secret=secret) == "damaged"
        for bit in range(8):
            flipped = bytearray(blob)
            flipped[position] ^= 1 << bit
            assert reason(bytes(flipped), secret=secret)
    assert reason(blob + b"\0", secret=secret) == "damaged"


@given(st.binary(max_size=200), st.integers(0, 400))
def test_any_other_bytes_are_an_entry_error(junk, keep):
    assert reason(encode()[:keep] + junk)


@given(
    st.recursive(
        st.none() | st.integers(-5, 5) | st.text(max_size=3),
        lambda s: st.lists(s) | st.dictionaries(st.text(max_size=3), s),
        max_leaves=8,
    )
)
def test_a_sealed_payload_of_another_shape_is_an_entry_error(value):
    assert reason(forge(msgpack.packb({"file": value}))) == "damaged"
    assert reason(entry.frame(msgpack.packb(value), [b""], None)) == "damaged"


def test_it_is_read_with_the_pure_python_msgpack_too(monkeypatch):
    blob = encode(secret=SECRET)
    monkeypatch.setattr(msgpack, "Unpacker", msgpack.fallback.Unpacker)
    monkeypatch.setattr(msgpack, "unpackb", msgpack.fallback.unpackb)
    assert entry.decode(blob, KEY, SECRET, LIMIT).files == FILES
    assert reason(blob[:-1]) == "damaged"


def test_an_entry_under_another_key_is_refused():
    assert reason(encode(), key=KEY + "d") == "wrong_key"


def test_a_newer_format_is_named():
    assert reason(msgpack.packb({"format": 2, "anything": [1]})) == "newer_format"


@pytest.mark.parametrize("signed_with", [None, b"another secret, as long"])
def test_a_reader_with_a_secret_takes_only_its_own_signature(signed_with, monkeypatch):
    blob = encode(secret=signed_with)
    monkeypatch.setattr(entry.payload, "unpack", lambda *_: pytest.fail("read before the check"))
    assert reason(blob, secret=SECRET) == "bad_signature"


@pytest.mark.parametrize(
    "name", ["../x", "/etc/x", "a/b", "..", ".", "", "a\\b", "C:x", "a\0", "x\n"]
)
def test_a_file_name_cannot_leave_its_folder(name):
    assert reason(forge(msgpack.packb({name: b""}))) == "damaged"
    with pytest.raises(EntryError, match="not a plain file name"):
        encode({name: b""})


def test_limits_hold_for_writers_and_readers():
    noise = {"file": random.Random(0).randbytes(5000)}
    with pytest.raises(EntryError, match="its size of"):
        encode(noise, limit=4000)
    with pytest.raises(EntryError, match="its unpacked size of"):
        encode({"file": bytes(20_000)}, limit=4000)
    assert reason(encode(noise), limit=4000) == "too_large"
    assert reason(encode(noise)[:1000], limit=4000) == "too_large"  # As a store hands it over.
    assert reason(encode({"file": bytes(20_000)}), limit=4000) == "too_large"
    assert reason(forge(b"\x80", deep=[[[[[[[[[1]]]]]]]]])) == "too_large"


@pytest.mark.parametrize(
    "make",
    [
        lambda: forge(msgpack.packb({"file": bytes(10**8)}), unpacked_bytes=100),
        lambda: forge(msgpack.packb({"file": bytes(10**8)})),
        lambda: forge(b"\x81\xa1a" + b"\xdd\x00\x30\x00\x00" + b"\xc0" * 0x300000),
        lambda: forge(b"\x81\xa1a" * 100_000 + b"\xc0"),
        lambda: entry.frame(b"\x91" * 100_000 + b"\xc0", [b""], None),
        lambda: entry.frame(b"\xdd\xff\xff\xff\xff", [b""], None),
    ],
    ids=["lying size", "huge", "wide", "deep", "deep header", "endless header"],
)
def test_bombs_are_refused_in_bounded_memory(make):
    blob = make()
    tracemalloc.start()
    try:
        assert reason(blob)
        assert tracemalloc.get_traced_memory()[1] < 10 * LIMIT
    finally:
        tracemalloc.stop()
