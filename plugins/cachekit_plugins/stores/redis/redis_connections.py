"""What managed Redis needs of a connection: fresh tokens, no stale sockets, and the right name."""

import contextlib
import ipaddress
import ssl
import time
from typing import Any

from cachekit import StoreError
from cachekit_plugins.stores.loopback import is_loopback
from cachekit_plugins.stores.redis.redis_url import RedisAddress

# A load balancer may drop a connection that is idle for a minute, and tell neither end.
IDLE_SECONDS = 30.0


class PasswordFile:
    """A credential provider for redis-py. The file is read at each connect, as tokens rotate."""

    def __init__(self, path: str, username: str | None) -> None:
        self._path, self._username = path, username

    def get_credentials(self) -> tuple[str, ...]:
        try:
            with open(self._path, encoding="utf-8-sig") as file:
                password = file.read().strip()
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8")
            raise StoreError(f"its password_file cannot be read ({cause})", "Check it") from None
        return (self._username, password) if self._username else (password,)


def passwords_of(address: RedisAddress) -> list[str]:
    """Return all that must be kept out of a message."""
    found = [address.options.get(n) for n in ("password", "ssl_password", "sentinel_password")]
    if path := address.options.get("password_file"):
        with contextlib.suppress(StoreError):
            found += PasswordFile(path, None).get_credentials()
    return [password for password in found if password]


def adapt(client: Any, stays_on_loopback: bool, cluster_name: str | None = None) -> Any:
    """Give a client that has not connected yet our kind of connection."""
    pool = client.connection_pool
    stock: Any = pool.connection_class
    needs_name = False

    class Connection(stock):  # type: ignore[misc]
        """Reconnects after a long pause, and can check a node's certificate by another name."""

        last_used = 0.0

        def _connect(self) -> Any:
            nonlocal needs_name
            self.last_used = time.monotonic()
            if stays_on_loopback and not (hasattr(self, "path") or is_loopback(self.host)):
                raise StoreError.open_to_all()
            try:
                return super()._connect()
            except ssl.SSLCertVerificationError:
                # A managed cluster announces addresses, but its certificate has only its name.
                if needs_name or not (cluster_name and _is_address(self.host)):
                    raise
                needs_name = True
                return super()._connect()

        def _wrap_socket_with_ssl(self, sock: Any) -> Any:
            address: str = self.host
            self.host: str = cluster_name if needs_name and cluster_name else address
            try:
                return super()._wrap_socket_with_ssl(sock)
            finally:
                self.host = address

        def send_packed_command(self, *args: Any, **kwargs: Any) -> None:
            if time.monotonic() - self.last_used > IDLE_SECONDS:
                self.disconnect()
            self.last_used = time.monotonic()
            super().send_packed_command(*args, **kwargs)

    pool.connection_class = Connection
    return client


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
