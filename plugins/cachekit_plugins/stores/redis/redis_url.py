"""Redis URLs as people type them.

redis-py's own parser drops or misreads what it does not know, and cuts a password at `/` or `#`.
No error here repeats a part of the URL that could be a password.
"""

import ipaddress
import os
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

from cachekit import SettingsError, provisional
from cachekit.provisional import messages
from cachekit_plugins.stores.loopback import is_loopback

_TLS_BY_SCHEME = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}
_SENTINEL = "+sentinel"
_CREDENTIALS = ("password", "password_file", "ssl_certfile")
_UNIX_SCHEMES = ("unix", "redis+unix", "valkey+unix")
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://(.*)", re.DOTALL)
_HOST_AND_PORT = re.compile(r"(?P<host>\[[^\]]*\]|[\w.-]*)(?::(?P<port>.*))?")
# With no scheme, only a port number tells a server from a relative path.
_WITHOUT_SCHEME = re.compile(
    r"(?:(?![/~.]).*@)?(?:\[[^\]]*\]|\w[\w.-]*):[0-9]+(?:/[0-9]*)?(?:\?.*)?"
)
_STARTS_WITH_OPTION = re.compile(r"[^@?]*\?(\w+)=")


def _database(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise ValueError("it must be a number, as in redis://host:6379/0")
    return int(text)


def _requirement(text: str) -> str:
    word = text.lower().removeprefix("cert_")
    if word not in ("required", "optional", "none"):
        raise ValueError("it must be required, optional or none")
    return word


def _boolean(text: str) -> bool:
    try:
        return provisional.parse_boolean(text)
    except ValueError:
        raise ValueError("it must be true or false") from None


def _verify_flags(text: str) -> list[ssl.VerifyFlags]:
    try:
        return [ssl.VerifyFlags[name] for name in re.findall(r"\w+", text.upper())]
    except KeyError:
        raise ValueError("it must list flags such as VERIFY_X509_STRICT") from None


_OPTIONS: dict[str, Callable[[str], Any]] = {
    "db": _database,
    "username": str,
    "password": str,
    "password_file": lambda text: os.path.abspath(os.path.expanduser(text)),
    "client_name": str,
    "sentinel_username": str,
    "sentinel_password": str,
    "ssl": _boolean,
    "ssl_ca_certs": os.path.expanduser,
    "ssl_ca_path": os.path.expanduser,
    "ssl_certfile": os.path.expanduser,
    "ssl_keyfile": os.path.expanduser,
    "ssl_password": str,
    "ssl_cert_reqs": _requirement,
    "ssl_check_hostname": _boolean,
    "ssl_exclude_verify_flags": _verify_flags,
    "ssl_include_verify_flags": _verify_flags,
}
# redis-py accepts these, so they occur in TORCHINDUCTOR_REDIS_URL. cachekit chooses them itself.
_OVERRULED = (
    "socket_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "retry_on_timeout",
    "health_check_interval",
    "max_connections",
    "decode_responses",
    "protocol",
)


@dataclass(frozen=True)
class RedisAddress:
    """A parsed Redis URL."""

    host: str = "localhost"
    port: int = 6379
    socket_path: str | None = None
    options: dict[str, Any] = field(default_factory=dict, repr=False)  # redis-py's own names.
    sentinels: tuple[tuple[str, int], ...] = ()
    service: str = ""  # The sentinels know the primary by this name.
    # This is set where a loopback address is all that vouches for the store. A sentinel or a
    # cluster's node there may still name a server elsewhere.
    stays_on_loopback: bool = False

    @property
    def has_credentials(self) -> bool:
        return any(self.options.get(name) for name in _CREDENTIALS)

    @property
    def is_local(self) -> bool:
        return bool(self.socket_path) or is_loopback(self.host)

    def anonymous(self) -> "RedisAddress":
        dropped = (*_CREDENTIALS, "username", "ssl_keyfile", "ssl_password")
        return replace(self, options={n: v for n, v in self.options.items() if n not in dropped})


def parse(url: str) -> RedisAddress | None:
    """Return None if `url` is not for Redis, and raise `SettingsError` if it is malformed."""
    if match := _SCHEME.fullmatch(url):
        scheme, rest = match[1].lower(), match[2]
    elif _WITHOUT_SCHEME.fullmatch(url):
        scheme, rest = "redis", url
    else:
        return None
    if scheme in _UNIX_SCHEMES:
        return _parse_socket(rest)
    tls = _TLS_BY_SCHEME.get(scheme.removesuffix(_SENTINEL))
    if tls is None:
        return None
    return _parse_sentinels(rest, tls) if scheme.endswith(_SENTINEL) else _parse_server(rest, tls)


def _parse_socket(rest: str) -> RedisAddress:
    options, rest = ({}, rest) if rest.startswith(("/", "~")) else _split_credentials(rest)
    path, _, query = rest.partition("?")
    path = os.path.expanduser(unquote(path))
    if not path.startswith("/") or "\0" in path:
        raise SettingsError("a socket needs an absolute path, as in unix:///run/redis.sock")
    options |= _parse_options(query)
    if any(name.startswith("ssl") for name in options):
        raise SettingsError("a Unix socket takes no ssl options")
    return RedisAddress(socket_path=path, options=options)


def _parse_server(rest: str, tls: bool) -> RedisAddress:
    options, rest = _split_credentials(rest)
    location, _, query = rest.partition("?")
    server, _, database = location.partition("/")
    if "," in server:
        raise SettingsError("name one node of a cluster; a list needs the scheme redis+sentinel://")
    host, port = _parse_host(server, 6379)
    options = _gather_options(options, database, query, tls)
    if any(name.startswith("sentinel_") for name in options):
        raise SettingsError("sentinel options need the scheme redis+sentinel://")
    return RedisAddress(host, port, options=options)


def _parse_sentinels(rest: str, tls: bool) -> RedisAddress:
    options, rest = _split_credentials(rest)
    location, _, query = rest.partition("?")
    servers, _, path = location.partition("/")
    service, _, database = path.partition("/")
    if not service:
        raise SettingsError("name the service, as in redis+sentinel://one,two,three/mymaster")
    sentinels = tuple(_parse_host(server.strip(), 26379) for server in servers.split(","))
    options = _gather_options(options, database, query, tls)
    return RedisAddress(*sentinels[0], None, options, sentinels, unquote(service))


def _parse_host(text: str, default_port: int) -> tuple[str, int]:
    if _is_ipv6(text):
        raise SettingsError("write an IPv6 address in brackets, as in redis://[::1]:6379")
    server = _HOST_AND_PORT.fullmatch(text)
    if not server:
        raise SettingsError("the host name has a character that no host name has")
    host = server["host"] or "localhost"
    if host.startswith("["):
        host = unquote(host[1:-1])
        if not _is_ipv6(host):
            raise SettingsError("what stands in brackets is not an IPv6 address")
    port = server["port"] or str(default_port)
    if not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise SettingsError("the port must be a number from 1 to 65535")
    return host, int(port)


def _gather_options(
    options: dict[str, Any], database: str, query: str, tls: bool
) -> dict[str, Any]:
    if database := database.rstrip("/"):
        options["db"] = _parse_option("db", database)
    options |= _parse_options(query)
    if tls and options.get("ssl") is False:
        raise SettingsError("the scheme asks for TLS and the option ssl forbids it")
    if options.pop("ssl", tls):
        options["ssl"] = True
    elif any(name.startswith("ssl_") for name in options):
        raise SettingsError("ssl options need the scheme rediss://")
    return options


def _split_credentials(rest: str) -> tuple[dict[str, Any], str]:
    """Split at the last `@` before the options, so that a password may hold any character."""
    end = len(rest)
    for position in [-1, *(match.start() for match in re.finditer("@", rest))]:
        option = _STARTS_WITH_OPTION.match(rest, position + 1)
        if option and option[1] in _OPTIONS:
            end = option.start(1)
            break
    credentials, at, _ = rest[:end].rpartition("@")
    username, colon, password = credentials.partition(":")
    if not colon:  # A lone word is the password, as it is for redis-cli.
        username, password = "", username
    found = {"username": unquote(username), "password": unquote(password)}
    return {name: text for name, text in found.items() if text}, rest[len(credentials + at) :]


def _parse_options(query: str) -> dict[str, Any]:
    options = {}
    follows_password = False
    for item in filter(None, query.split("&")):
        name, _, text = item.partition("=")
        name = name.strip().lower()
        if name in _OPTIONS:
            options[name] = _parse_option(name, unquote(text))
        elif name not in _OVERRULED:
            meant = provisional.nearest(name, [*_OPTIONS, *_OVERRULED])
            if follows_password and not meant:
                raise SettingsError("an unknown option follows the password; write its & as %26")
            problem = f"the URL option {name[:40]!r} is unknown"
            problem += f" (did you mean {meant}?)" if meant else ""
            if meant and meant.startswith("ssl"):  # Ignoring it might send the password in clear.
                raise SettingsError(problem)
            messages.warn_once(f"option {name}", f"{problem}. It is ignored.")
        follows_password = name.endswith("password")
    return options


def _parse_option(name: str, text: str) -> Any:
    try:
        return _OPTIONS[name](text)
    except ValueError as error:
        subject = "the database" if name == "db" else f"the URL option {name}"
        raise SettingsError(f"{subject} cannot be understood: {error}") from None


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True
