import os
from datetime import timedelta

import pytest

import cachekit
from cachekit.config import settings

SECRET = "0123456789abcdef0123"


def load(**variables):
    return settings.load({f"CACHEKIT_{name}": value for name, value in variables.items()})


@pytest.mark.parametrize("wrap", ["{}", "  {} ", '"{}"', "'{}'", "{}\n", '"{}"\r\n', "\ufeff{}"])
def test_spaces_quotes_and_line_ends_are_not_part_of_a_value(wrap, said):
    typed = {"URL": "redis://a", "MODE": "read-only", "SECRET": SECRET, "TTL": "1h", "STRICT": "1"}
    assert load(**{name: wrap.format(value) for name, value in typed.items()}) == settings.Settings(
        "redis://a", "read-only", SECRET.encode(), ttl=3600, strict=True
    )
    assert said() == []


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        *(("STRICT", word, True) for word in ("1", "true", "Yes", "ON")),
        *(("SUMMARY", word, False) for word in ("0", "False", "no", "OFF")),
        *(("MODE", word, "read-only") for word in ("read_only", "ReadOnly", "read only", "RO")),
        ("MODE", "read_write", "read-write"),
        ("TTL", "7d", 604800),
        ("TTL", "12H", 43200),
        ("TTL", "3600", 3600),
        ("TTL", "1h 30m", 5400),
        ("TTL", "2 weeks", 1209600),
        ("TTL", "1.5 days", 129600),
        ("TTL", "Never", None),
        ("TTL", "1y", 365 * 86400),
        ("TTL", "2 Years", 730 * 86400),
        ("MAX_DIRECTORY_SIZE", "1TB", 10**12),
        ("MAX_DIRECTORY_SIZE", "1.5 TiB", 3 * 2**39),
        ("MAX_DIRECTORY_SIZE", "50000000", 50_000_000),
        ("TTL", "", 14 * 86400),
        ("TIMEOUT", "500ms", 0.5),
        ("MAX_ENTRY_SIZE", "64 MB", 64_000_000),
        ("MAX_DIRECTORY_SIZE", "2Gi", 2**31),
        ("LABELS", "model = llama, env=a=b,", {"model": "llama", "env": "a=b"}),
        ("NAMESPACE", "team/*: é", "team/*: é"),
    ],
)
def test_values_as_typed(name, typed, expected, said):
    assert getattr(load(**{name: typed}), name.lower()) == expected
    assert said() == []


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("TIMEOUT", "nan"),
        ("SUMMARY", "maybe"),
        ("MAX_ENTRY_SIZE", "big"),
        ("MAX_ENTRY_SIZE", "50"),
        ("LABELS", "llama"),
    ],
)
def test_a_bad_harmless_variable_warns_and_takes_its_default(name, typed, said):
    assert getattr(load(**{name: typed}), name.lower()) == getattr(load(), name.lower())
    (warning,) = said()
    assert f"CACHEKIT_{name}" in warning


@pytest.mark.parametrize(
    "typed", ["soon", "0", "-1", "1 30", "1,5d", "3 months", "1e9", "1M5", "6M"]
)
def test_a_bad_lifetime_warns_and_expires_nothing(typed, said):
    assert load(TTL=typed).ttl is None
    (warning,) = said()
    assert "CACHEKIT_TTL" in warning and "does not expire" in warning


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"MODE": "raed-only"}, "CACHEKIT_MODE: 'raed-only' is neither"),
        ({"SECRET": "hunter2"}, "CACHEKIT_SECRET: a secret needs at least 16 bytes"),
        ({"SECRET_FILE": "hunter2"}, "CACHEKIT_SECRET_FILE: the file cannot be read"),
        ({"SECRET_FILE": os.devnull}, "CACHEKIT_SECRET_FILE: a secret needs"),
        ({"SECERT": "hunter2" * 3}, "did you mean CACHEKIT_SECRET?"),
        ({"MDOE": "read-only"}, "did you mean CACHEKIT_MODE?"),
        ({"READ_ONLY": "1"}, "did you mean CACHEKIT_MODE?"),
        ({"NAMESPACE": "n" * 200}, "CACHEKIT_NAMESPACE"),
        ({"DISABLE": "perhaps"}, "CACHEKIT_DISABLE"),
    ],
)
def test_a_protection_that_is_not_understood_turns_the_cache_off(
    variables, cause, monkeypatch, said
):
    for name, value in variables.items():
        monkeypatch.setenv(f"CACHEKIT_{name}", value)
    assert cachekit.enable() is False
    assert cachekit.stats()["enabled"] is False
    (warning,) = said()
    assert cause in warning and "The cache is off" in warning and "hunter2" not in warning


def test_a_small_size_without_a_unit_caps_nothing_or_is_pointed_out(said):
    assert load(MAX_DIRECTORY_SIZE="50").max_directory_size == settings.UNLIMITED_SIZE
    assert "'50' has no unit; write 50GB" in said()[0]
    assert settings.load({}, {"max_entry_size": 50}).max_entry_size == 50
    assert "is taken as bytes" in said()[0]


def test_a_variable_that_only_looks_like_a_protection_is_ignored(said):
    assert load(MODEL="resnet") == load()
    assert len(said()) == 1


def test_a_misspelt_variable_gets_the_nearest_name(said):
    load(TLL="1d", SERVICE_HOST="10.0.0.1", REDIS_PORT_6379_TCP="tcp://10.0.0.1:6379")
    assert said() == [
        "cachekit: CACHEKIT_TLL is not a setting (did you mean CACHEKIT_TTL?). It is ignored."
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_secret_is_the_same_in_a_file(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my secret").write_bytes(f"{SECRET}\r\n".encode(encoding))
    assert load(SECRET_FILE="~/my secret", SECRET=SECRET).secret == SECRET.encode()
    with pytest.raises(settings.UnsafeEnvironment, match="differ"):
        load(SECRET_FILE="~/my secret", SECRET=SECRET + "x")


def test_repr_shows_no_secret():
    assert "hunter2" not in repr(load(URL="redis://:hunter2@a", SECRET="hunter2" * 3))


@pytest.mark.parametrize(
    ("environ", "url"),
    [
        ({"TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "1"}, "redis://localhost:6379"),
        ({"TORCHINDUCTOR_REDIS_HOST": "::1", "TORCHINDUCTOR_REDIS_PORT": "7"}, "redis://[::1]:7"),
        ({"TORCHINDUCTOR_REDIS_URL": "redis://a", "TORCHINDUCTOR_REDIS_HOST": "b"}, "redis://a"),
        ({"TORCHINDUCTOR_REDIS_URL": "redis://a", "CACHEKIT_URL": "/folder"}, "/folder"),
    ],
)
def test_torchs_own_address(environ, url):
    assert settings.load(environ).url == url


def test_with_no_url_the_store_is_in_the_users_cache_folder(tmp_path):
    assert load().url == str(tmp_path / "user-cache" / "cachekit")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"url": "ftp://key:hunter2@bucket"}, r"url: no store serves ftp://\*\*\*@bucket"),
        ({"url": "redis://a:port"}, "url: the port must be"),
        ({"url": 6379}, "url: expected text, got int"),
        ({"url": ""}, "url: it is empty"),
        ({"mode": "write"}, "mode: 'write' is neither"),
        ({"secret": b"short"}, "secret: a secret needs"),
        ({"ttl": -5}, "ttl: -5 must be more than 0"),
        ({"ttl": True}, "ttl: expected text, got bool"),
        ({"labels": {"": "x"}}, "labels: a label has no name"),
    ],
)
def test_a_bad_argument_raises_and_changes_nothing(arguments, cause, tmp_path):
    cachekit.enable(tmp_path)
    with pytest.raises(cachekit.SettingsError, match=cause):
        cachekit.enable(**arguments)
    assert cachekit.stats()["enabled"] and os.environ["CACHEKIT_URL"] == str(tmp_path)


def test_arguments_reach_child_processes_until_disable(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEKIT_TTL", "1d")
    before = dict(os.environ)
    arguments = {
        "url": tmp_path,
        "secret": b"\xff\x00" + SECRET.encode(),
        "ttl": timedelta(hours=2),
        "labels": {"model": "a b"},
        "mode": "read-only",
        "timeout": 0.25,
    }
    assert cachekit.enable(**arguments)
    assert settings.load(os.environ) == settings.load({}, arguments)
    cachekit.disable()
    assert dict(os.environ) == before


def test_disable_in_the_environment_beats_enable(tmp_path, monkeypatch):
    monkeypatch.setenv("CACHEKIT_DISABLE", " Yes ")
    assert cachekit.enable(tmp_path) is False
