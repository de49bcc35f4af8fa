from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cachekit import SettingsError
from cachekit.util.messages import redact_url
from cachekit_plugins.stores.redis.redis_url import RedisAddress, parse


def address(host, port=6379, **options):
    return RedisAddress(host, port, options=options)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://cache", address("cache")),
        ("redis://cache:7000/", address("cache", 7000)),
        ("REDIS://cache:7000/3", address("cache", 7000, db=3)),
        ("cache.internal:7000", address("cache.internal", 7000)),
        ("redis:6379", address("redis")),
        (":pw@cache:7000/1", address("cache", 7000, password="pw", db=1)),
        ("valkey://my_cache", address("my_cache")),
        ("Rediss://cache", address("cache", ssl=True)),
        ("valkeys://cache", address("cache", ssl=True)),
        ("redis://cache?ssl=true", address("cache", ssl=True)),
        ("redis://[::1]:7000", address("::1", 7000)),
        ("[2001:db8::1]:7000", address("2001:db8::1", 7000)),
        ("redis://pw@cache", address("cache", password="pw")),
        (
            "redis://me:p@s/s#w?d@cache/2",
            address("cache", username="me", password="p@s/s#w?d", db=2),
        ),
        ("redis://:p%40ss@cache", address("cache", password="p@ss")),
        ("redis://:100%@cache", address("cache", password="100%")),
        ("redis://cache?password=a@b", address("cache", password="a@b")),
        (
            "redis://me:x@cache?client_name=a@b",
            address("cache", username="me", password="x", client_name="a@b"),
        ),
        ("redis://cache?decode_responses=false&socket_timeout=5", address("cache")),
        (
            "redis+sentinel://:pw@a,b:7/main/2",
            RedisAddress(
                "a", 26379, None, {"password": "pw", "db": 2}, (("a", 26379), ("b", 7)), "main"
            ),
        ),
        ("unix:///run/r.sock?db=1", RedisAddress(socket_path="/run/r.sock", options={"db": 1})),
        (
            "unix://:p@w@/run/r.sock",
            RedisAddress(socket_path="/run/r.sock", options={"password": "p@w"}),
        ),
    ],
)
def test_urls_as_typed(url, expected, said):
    assert parse(url) == expected
    assert said() == []


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://:hunter2@cache:http", "port must be a number"),
        ("redis://me:hunter2", "port must be a number"),
        ("redis://:hunter2@cache:70000", "port must be a number"),
        ("redis://:hunter2@cache/models", "database cannot be understood"),
        ("redis://:hunter2@::1", "in brackets"),
        ("redis://:hunter2@[cache]", "not an IPv6 address"),
        ("redis://:hunter2@my cache", "host name"),
        ("redis://:hunter2@cache?ssl_ca_certs=/ca.pem", "need the scheme rediss"),
        ("rediss://:hunter2@cache?ssl_ca_cert=/ca.pem", "did you mean ssl_ca_certs"),
        ("rediss://:hunter2@cache?ssl=false", "forbids"),
        ("redis://cache?password=a&hunter2", "%26"),
        ("redis+sentinel://:hunter2@a,b", "name the service"),
        ("redis://:hunter2@a:1,b:2", "name one node"),
        ("unix://:hunter2@r.sock", "absolute path"),
    ],
)
def test_a_bad_url_names_the_cause_and_not_the_password(url, cause):
    with pytest.raises(SettingsError, match=cause) as caught:
        parse(url)
    assert "hunter2" not in str(caught.value) + redact_url(url)


def test_a_misspelt_option_is_ignored_with_the_nearest_name(said):
    assert parse("redis://cache?socket_timout=3") == address("cache")
    (warning,) = said()
    assert "socket_timout" in warning and "did you mean socket_timeout?" in warning


@given(st.text("@/#:?&[] ;+\\'\"xyzé", min_size=1), st.booleans())
def test_any_password_is_read_as_typed_or_as_escaped(password, escaped):
    password = f"<{password}>"
    url = f"redis://me:{quote(password, safe='') if escaped else password}@cache:7000/1"
    assert parse(url) == address("cache", 7000, username="me", password=password, db=1)
    assert redact_url(url) in ("redis://***@cache:7000/1", "redis://***")
